"""How values of under 8 bits are cut into bit planes, for the packer and the generated code alike.

Codes are cut a run at a time: RUN_INPUTS inputs of a panel's outputs. A run's vector `2 * quad + side` has the codes
of four inputs, for the first or the second half of the outputs.

Codes from a grid are not stored as runs. A block has the planes of its indices, and then each run's vector of signs.
The tile makes the runs from those. Each index gives a pattern: 16 bits with the magnitudes of that entry's weights.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmchat.models.quantise.grids import Grid, load_grid
from warmchat.models.quantise.weight_format import WeightFormat

RUN_INPUTS, RUN_QUADS, RUN_VECTORS = 16, 4, 8
PATTERN_BITS = 16


class Field(NamedTuple):
    """Where some bits of one vector's elements are kept."""

    vector: int  # among the stored vectors
    shift: int  # within each stored element
    width: int
    position: int  # within each of the vector's own elements

    def mask(self, element_bits: int) -> int:
        """The lowest `width` bits of each element in a 32-bit lane."""
        return sum((1 << self.width) - 1 << first for first in range(0, 32, element_bits))


def bit_fields(bits: int, vector: int, count: int, element_bits: int = 8) -> list[Field]:
    """For one of `count` vectors. Five bits are a plane that is 4 bits wide, and then a plane of 1."""
    fields, position = [], 0
    for width in (8, 4, 2, 1):
        if bits & width:
            stored, shift = divmod(position * count + vector * width, element_bits)
            fields.append(Field(stored, shift, width, position))
            position += width
    return fields


def code_fields(format: WeightFormat, vector: int) -> list[Field]:
    if not format.grid:
        return bit_fields(format.bits, vector, RUN_VECTORS)
    # A pattern belongs to one output, so each side has vectors of its own.
    spacing, (quad, side) = pattern_vectors(load_grid(format.grid)), divmod(vector, 2)
    stored, shift = divmod((side * RUN_QUADS + quad) * spacing, 8)
    return [Field(stored, shift, format.bits - 1, 0), Field(spacing, vector, 1, format.bits - 1)]


def run_vectors(format: WeightFormat) -> int:
    """The vectors that the planes of a run take."""
    return pattern_vectors(load_grid(format.grid)) + 1 if format.grid else format.bits


def pattern_vectors(grid: Grid) -> int:
    """In a run. This is also how many of a pattern's bits each weight has."""
    return PATTERN_BITS // grid.width


def patterns(grid: Grid) -> NDArray[np.uint16]:
    """Each entry's pattern. Its first byte has the even weights, and its second the odd ones."""
    pairs = grid.entries.view(np.uint16)
    shifts = np.arange(0, 8, pattern_vectors(grid), dtype=np.uint16)
    joined: NDArray[np.uint16] = np.bitwise_or.reduce(pairs << shifts, axis=1)
    return joined


def input_order(format: WeightFormat) -> list[int]:
    """The order in which a block's inputs are multiplied. A lane holds two patterns, so a quad has a pair from each."""
    inputs: NDArray[np.int64] = np.arange(format.block)
    if format.grid:
        inputs = inputs.reshape(-1, 2, load_grid(format.grid).width // 2, 2).swapaxes(1, 2)
    order: list[int] = inputs.ravel().tolist()
    return order
