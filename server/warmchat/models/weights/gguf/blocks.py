"""Unpacks ggml's quantised blocks into a `QuantisedMatrix`, with the same integers and scales.

Each function below takes the blocks of one type as [block, byte], and returns the matrix's arrays in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ1_S, IQ2_XXS, IQ4_NL, Q4_K
from numpy.typing import NDArray

from warmchat.models.quantise.grids import load_grid
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.weights import mxfp4

Bytes = NDArray[np.uint8]
Arrays = dict[str, NDArray[Any]]  # by the name of the field in `QuantisedMatrix`

ROWS = 256  # unpacked at a time, so that the temporary arrays stay in the CPU's cache


@dataclass(frozen=True)
class BlockType:
    format: WeightFormat
    unpack: Callable[[Bytes], Arrays]


def _half(blocks: Bytes, start: int) -> NDArray[np.float16]:
    return blocks[:, start : start + 2].view(np.float16)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Split bytes into fields of `bits`. Each `run` of bytes gives all its lowest fields, then the next ones up."""
    runs = np.ascontiguousarray(packed).reshape(-1, run)
    mask = (1 << bits) - 1
    # A run is moved as one item, which is several times faster than moving its bytes.
    planes = [((runs >> shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=1).view(np.uint8).reshape(len(packed), -1)


def _five_bit_codes(packed: Bytes) -> Bytes:
    """Four bytes with the top bit of each code, and then the low nibbles."""
    top_bits = np.unpackbits(packed[:, :4].ravel(), bitorder="little").reshape(-1, 32)
    return _fields(packed[:, 4:], 4, 16) | top_bits * 16


def _q8_0(blocks: Bytes) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": blocks[:, 2:] ^ 128}  # from signed to unsigned


def _q4_0(blocks: Bytes) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": _fields(blocks[:, 2:], 4, 16)}


def _q4_1(blocks: Bytes) -> Arrays:
    return {"scales": _half(blocks, 0), "offsets": -_half(blocks, 2), "codes": _fields(blocks[:, 4:], 4, 16)}


def _q5_0(blocks: Bytes) -> Arrays:
    return {"scales": _half(blocks, 0), "codes": _five_bit_codes(blocks[:, 2:])}


def _q5_1(blocks: Bytes) -> Arrays:
    return {"scales": _half(blocks, 0), "offsets": -_half(blocks, 2), "codes": _five_bit_codes(blocks[:, 4:])}


def _k_factors(blocks: Bytes) -> Arrays:
    scale_steps, offset_steps = Q4_K.get_scale_min(blocks[:, 4:16])
    return {
        "scales": _half(blocks, 0),
        "offsets": _half(blocks, 2),
        "scale_steps": scale_steps.view(np.int8),
        "offset_steps": offset_steps.view(np.int8),
    }


def _q2_k(blocks: Bytes) -> Arrays:
    return {
        "scale_steps": (blocks[:, :16] & 15).view(np.int8),
        "offset_steps": (blocks[:, :16] >> 4).view(np.int8),
        "codes": _fields(blocks[:, 16:80], 2, 32),
        "scales": _half(blocks, 80),
        "offsets": _half(blocks, 82),
    }


def _q3_k(blocks: Bytes) -> Arrays:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) * 4
    steps = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) * 16
    return {"codes": codes, "scale_steps": steps.view(np.int8) - 32, "scales": _half(blocks, 108)}


def _q4_k(blocks: Bytes) -> Arrays:
    return _k_factors(blocks) | {"codes": _fields(blocks[:, 16:], 4, 32)}


def _q5_k(blocks: Bytes) -> Arrays:
    return _k_factors(blocks) | {"codes": _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) * 16}


def _q6_k(blocks: Bytes) -> Arrays:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) * 16
    return {"codes": codes, "scale_steps": blocks[:, 192:208].view(np.int8), "scales": _half(blocks, 208)}


def _iq4_xs(blocks: Bytes) -> Arrays:
    steps = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) * 16
    return {"scales": _half(blocks, 0), "scale_steps": steps.view(np.int8) - 32, "codes": _fields(blocks[:, 8:], 4, 16)}


def _mxfp4(blocks: Bytes) -> Arrays:
    return {"scales": mxfp4.scales_of(blocks[:, :1]), "codes": _fields(blocks[:, 1:], 4, 16)}


def _tq1_0(blocks: Bytes) -> Arrays:
    """A byte is a fraction in base 3, whose digits are codes. Multiplying it by 3 drops the first."""
    runs = ((blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4))
    fractions = np.concatenate([run * 3**digit for run, digits in runs for digit in range(digits)], axis=1)
    return {"codes": (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8), "scales": _half(blocks, 52)}


def _tq2_0(blocks: Bytes) -> Arrays:
    return {"codes": _fields(blocks[:, :64], 2, 32), "scales": _half(blocks, 64)}


def _grid_format(name: str, group: int, unit: float) -> WeightFormat:
    """A code's top bit is its sign. In IQ1 it says whether an eighth is added to the grid's value, or subtracted."""
    grid = load_grid(name)
    magnitudes = np.resize(grid.magnitudes, 1 << (len(grid.magnitudes) - 1).bit_length())
    halves = [magnitudes / IQ1_S.delta + sign if grid.shares_top_bit else magnitudes * sign for sign in (1, -1)]
    values = np.concatenate(halves).astype(int).tolist()
    zero = -min(values)
    return WeightFormat(
        (len(values) - 1).bit_length(), group, 256, zero=zero, levels=tuple(each + zero for each in values),
        has_scale_steps=True, step_bits=4, lowest_step=1, step_stride=2, unit=unit, grid=name,
    )  # fmt: skip


def _from_grid(
    name: str, scales: NDArray[np.float16], steps: NDArray[Any], indices: NDArray[Any], top: Bytes
) -> Arrays:
    """`top` has a byte for each eight weights, with the top bits of their codes. A stored step `n` means `2n + 1`."""
    grid = load_grid(name)
    codes = grid.entries.view(f"u{grid.width}").take(indices).view(np.uint8).ravel()
    codes |= np.unpackbits(top.ravel(), bitorder="little") * (1 << (len(grid.magnitudes) - 1).bit_length())
    return {"scales": scales, "scale_steps": (2 * steps + 1).astype(np.int8), "codes": codes}


def _word_fields(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """The four lowest fields of each word, as [block, word, field]."""
    return np.stack([words >> bits * field & (1 << bits) - 1 for field in range(4)], axis=-1)


def _indices(low_bytes: Bytes, high_bits: NDArray[Any]) -> NDArray[Any]:
    return low_bytes | high_bits.reshape(low_bytes.shape).astype(np.uint16) << 8


def _eight_signs(seven_signs: NDArray[Any]) -> Bytes:
    """The eighth is not stored, as an even number of the weights are negative."""
    signs: Bytes = np.frombuffer(IQ2_XXS.ksigns, np.uint8).take(seven_signs)
    return signs


def _iq1_s(blocks: Bytes) -> Arrays:
    words = blocks[:, 34:].view(np.uint16)
    indices, top = _indices(blocks[:, 2:34], _word_fields(words, 3)), (words >> 15).astype(np.uint8).repeat(4) * 255
    return _from_grid("IQ1_S", _half(blocks, 0), words >> 12 & 7, indices, top)


def _iq1_m(blocks: Bytes) -> Arrays:
    """The scale is spread over the top nibbles of the four words that hold the steps."""
    nibbles, words = _fields(blocks[:, 32:48], 4, 1), blocks[:, 48:].view(np.uint16)
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1).view(np.float16)
    indices = _indices(blocks[:, :32], nibbles & 7)
    return _from_grid("IQ1_S", scales, _word_fields(words, 3), indices, (nibbles >> 3) * 255)


def _iq2_xxs(blocks: Bytes) -> Arrays:
    indices, words = blocks[:, 2:].reshape(len(blocks), -1, 8)[..., :4], blocks[:, 2:].view(np.uint32)[:, 1::2]
    return _from_grid("IQ2_XXS", _half(blocks, 0), words >> 28, indices, _eight_signs(_word_fields(words, 7)))


def _iq2_xs(blocks: Bytes) -> Arrays:
    words, steps = blocks[:, 2:66].view(np.uint16), _fields(blocks[:, 66:], 4, 1)
    return _from_grid("IQ2_XS", _half(blocks, 0), steps, words & 511, _eight_signs(words >> 9))


def _iq2_s(blocks: Bytes) -> Arrays:
    indices = _indices(blocks[:, 2:34], _fields(blocks[:, 66:74], 2, 1))
    return _from_grid("IQ2_S", _half(blocks, 0), _fields(blocks[:, 74:], 4, 1), indices, blocks[:, 34:66])


def _iq3_xxs(blocks: Bytes) -> Arrays:
    words = blocks[:, 66:].view(np.uint32)
    return _from_grid("IQ3_XXS", _half(blocks, 0), words >> 28, blocks[:, 2:66], _eight_signs(_word_fields(words, 7)))


def _iq3_s(blocks: Bytes) -> Arrays:
    indices = _indices(blocks[:, 2:66], _fields(blocks[:, 66:74], 1, 1))
    return _from_grid("IQ3_S", _half(blocks, 0), _fields(blocks[:, 106:], 4, 1), indices, blocks[:, 74:106])


K_QUANT = WeightFormat(4, 32, 256, has_scale_steps=True, has_offsets=True, has_offset_steps=True, step_bits=6)
NON_LINEAR = WeightFormat(4, 32, 32, zero=128, levels=tuple(level + 128 for level in IQ4_NL.kvalues))
TERNARY = WeightFormat(2, 256, 256, zero=1)
NATIVE_TYPES = {
    GGMLQuantizationType.Q8_0: BlockType(WeightFormat(8, 32, 32, zero=128), _q8_0),
    GGMLQuantizationType.Q4_0: BlockType(WeightFormat(4, 32, 32, zero=8), _q4_0),
    GGMLQuantizationType.Q4_1: BlockType(WeightFormat(4, 32, 32, has_offsets=True), _q4_1),
    GGMLQuantizationType.Q5_0: BlockType(WeightFormat(5, 32, 32, zero=16), _q5_0),
    GGMLQuantizationType.Q5_1: BlockType(WeightFormat(5, 32, 32, has_offsets=True), _q5_1),
    GGMLQuantizationType.Q2_K: BlockType(replace(K_QUANT, bits=2, group=16, step_bits=4), _q2_k),
    GGMLQuantizationType.Q3_K: BlockType(
        WeightFormat(3, 16, 256, zero=4, has_scale_steps=True, step_bits=6, lowest_step=-32), _q3_k
    ),
    GGMLQuantizationType.Q4_K: BlockType(K_QUANT, _q4_k),
    GGMLQuantizationType.Q5_K: BlockType(replace(K_QUANT, bits=5), _q5_k),
    GGMLQuantizationType.Q6_K: BlockType(WeightFormat(6, 16, 256, zero=32, has_scale_steps=True), _q6_k),
    GGMLQuantizationType.TQ1_0: BlockType(TERNARY, _tq1_0),
    GGMLQuantizationType.TQ2_0: BlockType(TERNARY, _tq2_0),
    GGMLQuantizationType.IQ1_S: BlockType(_grid_format("IQ1_S", 32, 1 / 8), _iq1_s),
    GGMLQuantizationType.IQ1_M: BlockType(_grid_format("IQ1_S", 16, 1 / 8), _iq1_m),
    GGMLQuantizationType.IQ2_XXS: BlockType(_grid_format("IQ2_XXS", 32, 1 / 8), _iq2_xxs),
    GGMLQuantizationType.IQ2_XS: BlockType(_grid_format("IQ2_XS", 16, 1 / 8), _iq2_xs),
    GGMLQuantizationType.IQ2_S: BlockType(_grid_format("IQ2_S", 16, 1 / 8), _iq2_s),
    GGMLQuantizationType.IQ3_XXS: BlockType(_grid_format("IQ3_XXS", 32, 1 / 4), _iq3_xxs),
    GGMLQuantizationType.IQ3_S: BlockType(_grid_format("IQ3_S", 32, 1.0), _iq3_s),
    GGMLQuantizationType.IQ4_NL: BlockType(NON_LINEAR, _q4_0),
    GGMLQuantizationType.IQ4_XS: BlockType(replace(NON_LINEAR, block=256, has_scale_steps=True), _iq4_xs),
    GGMLQuantizationType.MXFP4: BlockType(mxfp4.MXFP4, _mxfp4),
}


def unpack(rows: Bytes, kind: GGMLQuantizationType) -> QuantisedMatrix:
    """`rows` is [output, byte], and `kind` is one of `NATIVE_TYPES`."""
    block_type, (_, block_bytes) = NATIVE_TYPES[kind], GGML_QUANT_SIZES[kind]
    arrays: dict[str, Any] = {}
    for first in range(0, len(rows), ROWS):
        some_rows = rows[first : first + ROWS]
        for name, values in block_type.unpack(some_rows.reshape(-1, block_bytes)).items():
            if name not in arrays:
                arrays[name] = np.empty((len(rows), values.size // len(some_rows)), values.dtype)
            arrays[name][first : first + ROWS] = values.reshape(len(some_rows), -1)
    return QuantisedMatrix(block_type.format, **arrays)
