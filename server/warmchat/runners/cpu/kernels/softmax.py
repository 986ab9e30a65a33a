"""The softmax of a tile of queries over one block of keys: from integer dot products to the weights' integer codes.

It works in a thread's private memory; see SCORES. Each pass covers all the tile's rows, so that the CPU can overlap one
row's reductions with the next row.
"""

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E, softcap
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.kv_codes import LARGEST_CODE, LARGEST_VALUE_CODE, LEAST_SCALE
from warmchat.runners.cpu.kernels.layout import (
    BLOCK_KEY_SCALES,
    BLOCK_VALUE_SCALES,
    FIRST_SEEN,
    MASS,
    OWN_PLACE,
    OWN_SLOT,
    ROW_STATISTICS,
    SCORES,
    STATISTICS,
    STEP,
    SUMS,
    TOP,
    TOTAL,
    WEIGHTS,
    Floats,
    Ints,
)
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import BLOCK, LANES, PANEL
from warmchat.runners.cpu.kernels.vector import (
    add,
    fma,
    larger,
    largest_lane,
    load,
    load_ints,
    multiply,
    rough_exp2,
    splat,
    store,
    store_code_panel,
    sum_lanes,
)

LOWEST_SCORE = -1e30  # the top score of no keys; finite, so that differences are never NaN
# The most that a row's codes may add up to, before rounding, if their products with values are to fit in 32 bits.
MOST_WEIGHT = 2**31 // LARGEST_VALUE_CODE - BLOCK


@kernel
def _places(row: Ints, first_key: int) -> tuple[int, int, int]:
    return row[FIRST_SEEN] - first_key, row[OWN_PLACE] - first_key, row[OWN_SLOT] - first_key


@kernel
def find_scores(op: Operation, private: Floats, rows: Ints, query_scales: Floats, first_key: int, length: int) -> None:
    """Turn dot products into scores, mask them, and find each row's top, rounded to a whole number.

    A leaf's own score moves to the position that the leaf stands for, so that each sum runs as if it lay there.
    """
    is_latent = op["value_size"] < op["key_size"]
    scales = BLOCK_VALUE_SCALES if is_latent else BLOCK_KEY_SCALES
    for row in range(len(rows)):
        start, factor, top = SCORES + row * BLOCK, splat(query_scales[row, 0]), splat(LOWEST_SCORE)
        for i in range(0, length, PANEL):
            left = multiply(multiply(load_ints(private, start + i), load(private, scales + i)), factor)
            right = multiply(multiply(load_ints(private, start + i + LANES), load(private, scales + i + LANES)), factor)
            store(private, start + i, left)
            store(private, start + i + LANES, right)
            top = larger(larger(left, right), top)

        low, own, slot = _places(rows[row], first_key)
        if is_latent or op["softcap"] or low > 0 or own < length - 1:
            if is_latent:  # add the rotated parts' products, which have scales of their own
                factor = splat(query_scales[row, 1])
                for i in range(0, length, LANES):
                    rotated = multiply(load_ints(private, SUMS + row * BLOCK + i), load(private, BLOCK_KEY_SCALES + i))
                    store(private, start + i, fma(rotated, factor, load(private, start + i)))
            if op["softcap"]:
                for i in range(start, start + length, LANES):
                    store(private, i, softcap(load(private, i), op["softcap"] * LOG2_E))
            if own < slot and 0 <= slot < length:
                private[start + own] = private[start + slot]
            private[start : start + min(max(low, 0), length)] = -np.inf
            private[start + max(own + 1, 0) : start + length] = -np.inf
            top = splat(LOWEST_SCORE)
            for i in range(start, start + length, PANEL):
                top = larger(larger(load(private, i), load(private, i + LANES)), top)
        store(private, STATISTICS + row * ROW_STATISTICS + TOP, splat(np.rint(largest_lane(top))))


@kernel
def weigh(private: Floats, rows: Ints, first_key: int, length: int) -> None:
    """Turn scores into weights, multiply each by the scale of its value, and round the products to codes.

    A leaf's own weight goes back to the slot that holds its value.
    """
    scales = private[BLOCK_VALUE_SCALES:]
    for row in range(len(rows)):
        start, statistics = SCORES + row * BLOCK, STATISTICS + row * ROW_STATISTICS
        _, own, slot = _places(rows[row], first_key)
        if is_leaf := own < slot and 0 <= slot < length:
            scales[own], scales[slot] = scales[slot], scales[own]
        top, total, mass, peak = load(private, statistics + TOP), splat(0.0), splat(0.0), splat(LEAST_SCALE)
        for i in range(0, length, LANES):
            weight = rough_exp2(load(private, start + i), top)
            scaled = multiply(weight, load(scales, i))
            store(private, start + i, scaled)
            total, mass, peak = add(total, weight), add(mass, scaled), larger(scaled, peak)
        if is_leaf:
            scales[own], scales[slot] = scales[slot], scales[own]
            private[start + slot], private[start + own] = private[start + own], 0
        store(private, statistics + TOTAL, total)
        store(private, statistics + MASS, mass)
        store(private, statistics + STEP, peak)

    for statistics in range(STATISTICS, STATISTICS + len(rows) * ROW_STATISTICS, ROW_STATISTICS):
        largest, whole = largest_lane(load(private, statistics + STEP)), sum_lanes(load(private, statistics + MASS))
        private[statistics + STEP] = max(largest * np.float32(1 / LARGEST_CODE), whole * np.float32(1 / MOST_WEIGHT))

    for row in range(len(rows)):
        inverse = splat(np.float32(1) / private[STATISTICS + row * ROW_STATISTICS + STEP])
        for i in range(row * BLOCK, row * BLOCK + length, PANEL):
            left, right = load(private, SCORES + i), load(private, SCORES + i + LANES)
            store_code_panel(private, WEIGHTS + i // 2, multiply(left, inverse), multiply(right, inverse))
