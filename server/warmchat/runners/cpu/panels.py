"""Writes a matrix in the order in which the matmul's tiles read it. `kernels/tiles/layout.py` describes that order."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat, float_format
from warmchat.runners.cpu.kernels.tiles.layout import RUN_VECTORS, bit_fields

Matrix = QuantisedMatrix | torch.Tensor
Bytes = NDArray[np.uint8]


def format_of(matrix: Matrix) -> WeightFormat:
    if isinstance(matrix, QuantisedMatrix):
        return matrix.format
    return float_format(str(matrix.dtype).removeprefix("torch."))


def rows_of(matrix: Matrix, outputs: slice | NDArray[np.int64]) -> Matrix:
    return matrix.rows(outputs) if isinstance(matrix, QuantisedMatrix) else matrix[outputs]


def pack_matrix(matrix: Matrix, panel: int) -> Bytes:
    """The last panel is filled up with outputs whose weights are zero."""
    format = format_of(matrix)
    blocks = matrix.shape[1] // format.block
    if not isinstance(matrix, QuantisedMatrix):
        values = matrix.contiguous().view(torch.uint8).numpy().view(f"u{matrix.element_size()}")
        return _by_block(values, blocks, panel).reshape(-1)
    parts = [_by_block(halves, blocks, panel) for halves in (matrix.scales, matrix.offsets) if halves is not None]
    if steps := [
        _by_block(each, blocks, panel) for each in (matrix.scale_steps, matrix.offset_steps) if each is not None
    ]:
        parts.append(_narrowed(np.concatenate(steps, axis=-1), format.step_bits, panel))
    quads = np.ascontiguousarray(matrix.codes).view(np.uint32)
    parts.append(_narrowed(_by_block(quads, blocks, panel), format.bits, panel))
    return np.concatenate(parts, axis=-1).reshape(-1)


def _by_block(values: NDArray[Any], blocks: int, panel: int) -> Bytes:
    """Turn [output, column] into [panel, block, the bytes of [column of the block, output of the panel]]."""
    if missing := -len(values) % panel:
        values = np.pad(values, ((0, missing), (0, 0)))
    transposed = np.ascontiguousarray(values.reshape(-1, panel, values.shape[1]).swapaxes(1, 2))
    return transposed.view(np.uint8).reshape(len(transposed), blocks, -1)


def _narrowed(values: Bytes, bits: int, panel: int) -> Bytes:
    """Keep the low `bits` of each byte, in bit planes."""
    if bits == 8:
        return values
    # With the vector's index first, each operation below runs over one long row.
    vectors = np.ascontiguousarray(values.reshape(-1, RUN_VECTORS, 2 * panel).swapaxes(0, 1)).view(np.uint32)
    stored = np.zeros_like(vectors[:bits])
    for index, vector in enumerate(vectors):
        for field in bit_fields(bits, index):
            mask = ((1 << field.width) - 1) * 0x01010101
            stored[field.vector] |= (vector >> field.position & mask) << field.shift
    return np.ascontiguousarray(stored.swapaxes(0, 1)).view(np.uint8).reshape(*values.shape[:2], -1)
