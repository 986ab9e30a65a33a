"""Writes a matrix in the order in which the matmul's tiles read it. `kernels/tiles/layout.py` describes that order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.quantise.grids import Grid, load_grid
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat, float_format
from warmchat.runners.cpu.kernels.tiles import planes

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
    if steps := [each for each in (matrix.scale_steps, matrix.offset_steps) if each is not None]:
        parts.append(_packed_steps(steps, format, blocks, panel))
    parts.append(_packed_codes(matrix.codes, format, blocks, panel))
    return np.concatenate(parts, axis=-1).reshape(-1)


def _packed_steps(steps: list[NDArray[np.int8]], format: WeightFormat, blocks: int, panel: int) -> Bytes:
    places = [(each - format.lowest_step) // format.step_stride for each in steps]
    values = np.concatenate([_by_block(each, blocks, panel) for each in places], axis=-1)
    count = values.shape[-1] // (2 * panel)
    if format.step_bits == 8:
        return values
    return _narrowed(values, [planes.bit_fields(format.step_bits, index, count) for index in range(count)], panel)


def _packed_codes(codes: Bytes, format: WeightFormat, blocks: int, panel: int) -> Bytes:
    codes = np.ascontiguousarray(codes)
    if format.grid:  # the order moves pairs of inputs
        pairs = codes.view(np.uint16).reshape(len(codes), blocks, -1)
        codes = pairs.take(np.array(planes.input_order(format)[::2]) // 2, axis=2).view(np.uint8).reshape(codes.shape)
    values = _by_block(codes.view(np.uint32), blocks, panel)
    if format.bits == 8:
        return values
    runs = _narrowed(values, [planes.code_fields(format, index) for index in range(planes.RUN_VECTORS)], panel)
    return _as_indices(runs, load_grid(format.grid), panel) if format.grid else runs


def _as_indices(runs: Bytes, grid: Grid, panel: int) -> Bytes:
    """Replace each pattern by its index in the grid. `kernels/tiles/grid.py` undoes this."""
    index_of = np.zeros(1 << planes.PATTERN_BITS, np.uint16)
    index_of[planes.patterns(grid)] = np.arange(len(grid.entries))
    words = runs.view(np.uint16).reshape(*runs.shape[:2], -1, planes.pattern_vectors(grid) + 1, panel)
    indices, top_bits = index_of.take(words[..., :-1, :]), words[..., -1, :]
    if grid.shares_top_bit:
        indices |= np.stack([top_bits >> side & 1 for side in (0, 1)], axis=-2) << grid.index_bits - 1
    count = indices[0, 0].size // panel
    fields = [planes.bit_fields(grid.index_bits, index, count, planes.PATTERN_BITS) for index in range(count)]
    stored = _narrowed(indices.reshape(*runs.shape[:2], -1), fields, panel)
    signs = np.ascontiguousarray(top_bits).view(np.uint8).reshape(*runs.shape[:2], -1)
    return stored if grid.shares_top_bit else np.concatenate([stored, signs], axis=-1)


def _by_block(values: NDArray[Any], blocks: int, panel: int) -> Bytes:
    """Turn [output, column] into [panel, block, the bytes of [column of the block, output of the panel]]."""
    if missing := -len(values) % panel:
        values = np.pad(values, ((0, missing), (0, 0)))
    transposed = np.ascontiguousarray(values.reshape(-1, panel, values.shape[1]).swapaxes(1, 2))
    return transposed.view(np.uint8).reshape(len(transposed), blocks, -1)


def _narrowed(values: NDArray[Any], fields: Sequence[Sequence[planes.Field]], panel: int) -> Bytes:
    """Cut vectors into bit planes. `fields` has an entry for each vector of a series, and the series repeats."""
    # With the vector's index first, each operation below runs over one long row.
    vectors = np.ascontiguousarray(values.view(np.uint32).reshape(-1, len(fields), panel // 2).swapaxes(0, 1))
    stored = np.zeros_like(vectors[: 1 + max(field.vector for own in fields for field in own)])
    for vector, own in zip(vectors, fields, strict=True):
        for field in own:
            stored[field.vector] |= (vector >> field.position & field.mask(8 * values.itemsize)) << field.shift
    return np.ascontiguousarray(stored.swapaxes(0, 1)).view(np.uint8).reshape(*values.shape[:2], -1)
