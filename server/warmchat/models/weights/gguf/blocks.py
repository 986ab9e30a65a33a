"""Unpacks ggml's quantised blocks into a `QuantisedMatrix`, with the same integers and scales.

Each function below takes the blocks of one type as [block, byte], and returns the matrix's arrays in the same order.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from gguf.quants import IQ4_NL, Q4_K
from numpy.typing import NDArray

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


K_QUANT = WeightFormat(4, 32, 256, has_scale_steps=True, has_offsets=True, has_offset_steps=True, step_bits=6)
NON_LINEAR = WeightFormat(4, 32, 32, zero=128, levels=tuple(level + 128 for level in IQ4_NL.kvalues))
NATIVE_TYPES = {
    GGMLQuantizationType.Q8_0: BlockType(WeightFormat(8, 32, 32, zero=128), _q8_0),
    GGMLQuantizationType.Q4_0: BlockType(WeightFormat(4, 32, 32, zero=8), _q4_0),
    GGMLQuantizationType.Q4_1: BlockType(WeightFormat(4, 32, 32, has_offsets=True), _q4_1),
    GGMLQuantizationType.Q5_0: BlockType(WeightFormat(5, 32, 32, zero=16), _q5_0),
    GGMLQuantizationType.Q5_1: BlockType(WeightFormat(5, 32, 32, has_offsets=True), _q5_1),
    GGMLQuantizationType.Q4_K: BlockType(K_QUANT, _q4_k),
    GGMLQuantizationType.Q5_K: BlockType(replace(K_QUANT, bits=5), _q5_k),
    GGMLQuantizationType.Q6_K: BlockType(WeightFormat(6, 16, 256, zero=32, has_scale_steps=True), _q6_k),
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
