"""One panel of a matrix product, with what follows it applied while the tile is at hand."""

import numpy as np
from numpy.typing import NDArray

from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Floats, Scratch
from warmchat.runners.cpu.kernels.rowwise import LOG2_E
from warmchat.runners.cpu.kernels.target import GROUP, GROUP_BYTES, LANES, MATMUL_ROWS, PANEL
from warmchat.runners.cpu.kernels.tiles import int8_tile
from warmchat.runners.cpu.kernels.vector import add, divide, exp2, load, multiply, splat, store

STORE, ADD, GATE = range(3)  # what to do with a tile: keep it, add it to `out`, or keep silu(gate) * up


@kernel
def panel_bytes(width: int) -> int:
    return width // GROUP * GROUP_BYTES


@kernel
def multiply_panel(
    weights: NDArray[np.int8],
    matrix: int,
    width: int,
    panel: int,
    scratch: Scratch,
    first_row: int,
    end_row: int,
    finish: int,
    out: Floats,
    out_width: int,
    tile: Floats,
) -> None:
    """Multiply rows of `scratch.quantised` by one panel of the matrix at `weights[matrix]`."""
    for row in range(first_row, end_row, MATMUL_ROWS):
        height = min(MATMUL_ROWS, end_row - row)
        int8_tile(height, scratch.quantised, row * width, width, weights, matrix + panel * panel_bytes(width), tile)
        for i in range(height):
            scale = splat(scratch.row_scales[row + i])
            left = multiply(load(tile, i * PANEL), scale)
            right = multiply(load(tile, i * PANEL + LANES), scale)
            if finish == GATE:
                silu = divide(left, add(splat(1.0), exp2(multiply(left, splat(-LOG2_E)))))
                store(out, (row + i) * out_width + panel * LANES, multiply(silu, right))
                continue
            at = (row + i) * out_width + panel * PANEL
            if finish == ADD:
                left, right = add(left, load(out, at)), add(right, load(out, at + LANES))
            store(out, at, left)
            store(out, at + LANES, right)
