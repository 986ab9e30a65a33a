"""Rounds queries, keys and values to integer codes, with one scale for each token's head.

Most x86 CPUs multiply int16 twice as fast as float32. The scales are chosen so that no 32-bit sum can overflow.
"""

import math

import numpy as np

from warmchat.runners.cpu.kernels import target
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Floats, Halves, Scratch
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import (
    add,
    fma,
    hadamard,
    larger,
    largest_lane,
    load,
    multiply,
    scatter_codes,
    splat,
    store,
    store_codes,
    subtract,
    sum_lanes,
)

# Where a KV head's parts begin in a page; see `LayerKv`.
KEY_SCALES, VALUE_SCALES, KEYS = 0, PAGE, 2 * PAGE

LARGEST_CODE, LARGEST_INT8 = 2**15 - 1, 2**7 - 1
# A dot product is at most the product of two lengths. This is the square root of 2**31, less room for rounding.
LONGEST_CODES = 46300
# Values leave some of the 31 bits to the weights that multiply them, whose rounding would otherwise be the larger.
LARGEST_VALUE_CODE = 2**13 - 1
# Scales stay finite whatever the input, so that a weight of zero cancels anything that a page's last user left in it.
LEAST_SCALE, MOST_SCALE = 2.0**-40, 2.0**40


padded = kernel(target.padded)


@kernel
def spread_outliers(row: Floats, size: int) -> None:
    """Turn a query or a key by an orthogonal matrix, which keeps their dot product.

    A few elements of a key are often far larger than the rest, and would leave those only a bit or two of an int8 code.
    """
    width = size & -size  # the largest power of two that divides it
    for i in range(0, size, LANES):
        store(row, i, multiply(hadamard(load(row, i)), splat(1 / math.sqrt(width))))
    step = LANES
    while step < width:
        for i in range(0, size, LANES):
            if not i & step:
                low, high = load(row, i), load(row, i + step)
                store(row, i, add(low, high))
                store(row, i + step, subtract(low, high))
        step *= 2


@kernel
def _choose_scale(row: Floats, size: int, largest_code: int | np.int64) -> np.float32:
    """The least bfloat16 scale at which the row's codes are within `largest_code` and LONGEST_CODES."""
    squares = peak = splat(0.0)
    for i in range(0, size, LANES):
        values = load(row, i)
        squares, peak = fma(values, values, squares), larger(multiply(values, values), peak)
    scale = math.sqrt(max(largest_lane(peak) / largest_code**2, sum_lanes(squares) / LONGEST_CODES**2))
    bits = np.float32(max(scale, LEAST_SCALE) if scale < MOST_SCALE else MOST_SCALE).view(np.int32)
    return np.int32((bits + 0xFFFF) >> 16 << 16).view(np.float32)


@kernel
def write_query(
    op: Operation, scratch: Scratch, row: int, first: int, values: Floats, size: int, factor: float
) -> None:
    """Write `size` elements of a query, from element `first` on. `factor` multiplies their scores."""
    scale = _choose_scale(values, size, np.int64(LARGEST_CODE))
    scratch.query_scales[row, int(first > 0)], inverse = scale * factor, splat(1 / scale)
    for i in range(0, size, LANES):
        store_codes(scratch.queries, row * op["key_size"] + first + i, multiply(load(values, i), inverse))


@kernel
def write_kv(op: Operation, head: Halves, place: int, is_value: bool, first: int, values: Floats, size: int) -> None:
    """Write `size` elements of a token's key or value, from element `first` on, to a page's head; see `LayerKv`."""
    largest = LARGEST_INT8 if op["is_int8"] else LARGEST_VALUE_CODE if is_value else LARGEST_CODE
    scale = _choose_scale(values, size, largest)
    head[(VALUE_SCALES if is_value else KEY_SCALES) + place] = np.float32(scale).view(np.int32) >> 16
    # Where the token's first element lies, and the steps to the second of a pair, the next pair and the next panel.
    if op["keys_by_token"]:
        start, member, pair, panel = place * PANEL, 1, 2, PAGE * PANEL
    elif is_value:
        start, member, pair, panel = place // 2 * 2 * PANEL + place % 2, 2, 4, PAGE * PANEL
    else:
        start, member, pair, panel = place // PANEL * padded(size) * PANEL + place % PANEL * 2, 1, 2 * PANEL, PANEL**2
    codes, inverse = head[KEYS + op["values_start"] * is_value :], splat(1 / scale)
    for i in range(0, size, LANES):
        at = start + (first + i) // PANEL * panel + (first + i) % PANEL // 2 * pair
        scatter_codes(codes, at, member, pair, op["is_int8"], multiply(load(values, i), inverse))
