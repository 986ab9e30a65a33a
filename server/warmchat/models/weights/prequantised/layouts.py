"""The tensors that stand for one quantised matrix, in each method's layout.

All three pack codes end to end into integer words, from the lowest bit. A 3-bit code may span two words.

    method              codes                            zero points                          scales
    GPTQ                qweight [inputs packed, outputs] qzeros [groups, outputs packed]      scales [groups, outputs]
    AWQ                 qweight [inputs, outputs packed] qzeros [groups, outputs packed]      scales [groups, outputs]
    compressed-tensors  weight_packed                    weight_zero_point                    weight_scale
                        [outputs, inputs packed]         [outputs packed, groups]             [outputs, groups]
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.weights.prequantised.grouped import GroupedMatrix
from warmchat.models.weights.prequantised.scheme import AWQ, GPTQ, PER_CHANNEL, Scheme

Parts = Mapping[str, torch.Tensor]  # a module's tensors, by the last part of their names
Words = NDArray[np.unsignedinteger[Any]]

CODES = ("qweight", "weight_packed")
OTHER_PARTS = ("qzeros", "scales", "g_idx", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble of a word that holds each of its eight outputs


def plain_name(name: str) -> str | None:
    """What a float checkpoint calls this tensor. A matrix is listed under its codes, so its other parts give None."""
    module, _, part = name.rpartition(".")
    if part in CODES:
        return f"{module}.weight"
    return None if part in OTHER_PARTS else name


def unpack_matrix(scheme: Scheme, parts: Parts) -> GroupedMatrix:
    """Raises ValueError if a part is missing or does not agree with the others."""
    if scheme.method == GPTQ:
        return _gptq(scheme, parts)
    return _awq(scheme, parts) if scheme.method == AWQ else _compressed_tensors(scheme, parts)


def _gptq(scheme: Scheme, parts: Parts) -> GroupedMatrix:
    scales = _scales(parts, "scales").T
    outputs, group_count = scales.shape
    zero_words = _words(parts, "qzeros", group_count, None, scheme.word_bits)
    bits = _bits(scheme, "qzeros", zero_words.shape[1], outputs)
    zeros = _zeros_plus_one(zero_words, bits) if scheme.stores_zeros_less_one else _unpack(zero_words, bits)
    words = _words(parts, "qweight", None, outputs, scheme.word_bits)
    codes = _unpack(words.T, bits)
    if "g_idx" in parts and math.ceil(parts["g_idx"].numel() * bits / scheme.word_bits) == len(words):
        codes = codes[:, : parts["g_idx"].numel()]  # drop the padding of the last word
    groups = _groups(scheme, parts, "g_idx", codes.shape[1], group_count)
    return GroupedMatrix(bits, codes, scales, _unless_symmetric(scheme, zeros[:, :outputs].T, bits), groups)


def _zeros_plus_one(words: Words, bits: int) -> NDArray[np.uint8]:
    """Unpack zero points of GPTQ's first format, from which gptqmodel has subtracted one.

    At 3 bits it subtracts from each code. Otherwise it subtracts a word of ones from each word, so a zero point of 0
    has borrowed from its neighbour, and only adding to the whole word undoes that.
    """
    if bits == 3:
        return ((_unpack(words, bits) + 1) & 7).astype(np.uint8)
    ones = sum(1 << shift for shift in range(0, 8 * words.itemsize, bits))
    return _unpack(words + words.dtype.type(ones), bits)


def _awq(scheme: Scheme, parts: Parts) -> GroupedMatrix:
    scales = _scales(parts, "scales").T
    outputs, group_count = scales.shape
    codes = _unpack_awq(_words(parts, "qweight", None, math.ceil(outputs / 8)))[:outputs]
    zeros = _unpack_awq(_words(parts, "qzeros", group_count, math.ceil(outputs / 8)))[:outputs]
    groups = _groups_in_order(scheme, codes.shape[1], group_count)
    return GroupedMatrix(4, codes, scales, _unless_symmetric(scheme, zeros, 4), groups)


def _compressed_tensors(scheme: Scheme, parts: Parts) -> GroupedMatrix:
    """Its codes and zero points are signed, and are stored with the middle code added, which cancels out."""
    outputs, inputs = map(int, _part(parts, "weight_shape", 2))
    scales = _scales(parts, "weight_scale", outputs)
    words = _words(parts, "weight_packed", outputs, None)
    bits = _bits(scheme, "weight_packed", words.shape[1], inputs)
    zeros = None
    # A config that has several groups of settings may make only some modules symmetric.
    if "weight_zero_point" in parts or (not scheme.is_symmetric and len(scheme.bits) == 1):
        zero_words = _words(parts, "weight_zero_point", math.ceil(outputs * bits / 32), scales.shape[1])
        zeros = _unpack(zero_words.T, bits)[:, :outputs].T
    groups = _groups(scheme, parts, "weight_g_idx", inputs, scales.shape[1])
    return GroupedMatrix(bits, _unpack(words, bits)[:, :inputs], scales, zeros, groups)


def _part(parts: Parts, name: str, *shape: int | None) -> torch.Tensor:
    """The named tensor, checked against `shape`, in which None stands for any size."""
    if name not in parts:
        raise ValueError(f"it has no {name}")
    found = parts[name].shape
    if 0 in found or len(found) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found, strict=True)):
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"expected {name} of shape [{expected}], got {list(found)}")
    return parts[name]


def _words(parts: Parts, name: str, rows: int | None, columns: int | None, word_bits: int = 32) -> Words:
    words, expected = _part(parts, name, rows, columns), getattr(torch, f"int{word_bits}")
    if words.dtype != expected:
        raise ValueError(f"expected {name} in {expected}, got {words.dtype}")
    return words.numpy().view(f"uint{word_bits}")


def _scales(parts: Parts, name: str, rows: int | None = None) -> NDArray[np.float32]:
    scales = _part(parts, name, rows, None)
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise ValueError(f"expected finite floats in {name}")
    return scales.float().numpy()


def _bits(scheme: Scheme, name: str, words: int, codes: int) -> int:
    for bits in scheme.bits:
        if words == math.ceil(codes * bits / scheme.word_bits):
            return bits
    raise ValueError(f"a row of {name} has {words} words, which is not {codes} codes of {scheme.bits[0]} bits")


def _unpack(words: Words, bits: int) -> NDArray[np.uint8]:
    """The codes along each row."""
    octets = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    if bits == 8:
        return octets
    runs: NDArray[Any] = octets  # each holds a whole number of codes
    if bits == 3:  # eight codes fill three bytes
        triples = np.pad(octets, ((0, 0), (0, -octets.shape[1] % 3))).astype(np.uint32)
        runs = triples[:, 0::3] | triples[:, 1::3] << 8 | triples[:, 2::3] << 16
    shifts = range(0, math.lcm(bits, 8), bits)
    codes = [(runs >> shift).astype(np.uint8, copy=False) & (1 << bits) - 1 for shift in shifts]
    return np.stack(codes, axis=-1).reshape(len(words), -1)


def _unpack_awq(words: Words) -> NDArray[np.uint8]:
    """From [input or group, outputs packed] to [output, input or group]."""
    columns = np.ascontiguousarray(words.T)
    nibbles = [(columns >> 4 * nibble).astype(np.uint8) & 15 for nibble in AWQ_NIBBLES]
    return np.stack(nibbles, axis=1).reshape(-1, len(words))


def _unless_symmetric(scheme: Scheme, zeros: NDArray[np.uint8], bits: int) -> NDArray[np.uint8] | None:
    """The zero points, or None if all are the middle code. Stored ones win over a config that says symmetric."""
    return None if scheme.is_symmetric and (zeros == 1 << (bits - 1)).all() else zeros


def _groups(scheme: Scheme, parts: Parts, name: str, inputs: int, group_count: int) -> NDArray[np.int64]:
    """The group of each input. compressed-tensors fills an index that it does not use with -1."""
    if name not in parts or (parts[name] == -1).all():
        return _groups_in_order(scheme, inputs, group_count)
    groups = _part(parts, name, inputs).long().numpy()
    if groups.min() < 0 or groups.max() >= group_count:
        raise ValueError(f"expected {name} from 0 to {group_count - 1}, got {groups.min()} to {groups.max()}")
    return groups


def _groups_in_order(scheme: Scheme, inputs: int, group_count: int) -> NDArray[np.int64]:
    sizes = [inputs if size == PER_CHANNEL else size for size in scheme.group_sizes]
    fitting = [size for size in sizes if math.ceil(inputs / size) == group_count]
    if not fitting:
        raise ValueError(f"it has {group_count} scales for {inputs} inputs in groups of {sizes[0]}")
    # Only the last group may be short. Of two sizes that give the same count, the one that leaves none short is meant.
    size = next((size for size in fitting if inputs % size == 0), fitting[0])
    return np.arange(inputs, dtype=np.int64) // size
