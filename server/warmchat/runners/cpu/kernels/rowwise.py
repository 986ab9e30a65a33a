"""The work on one token's row between the matrix products."""

import math

import numpy as np

from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Floats, Model, Rows, Scratch, Shape
from warmchat.runners.cpu.kernels.target import LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import (
    absolute,
    add,
    fma,
    larger,
    largest_lane,
    load,
    multiply,
    splat,
    store,
    store_halves,
    store_rounded,
    subtract,
    sum_lanes,
)

LOG2_E = math.log2(math.e)


@kernel
def quantise(source: Floats, start: int, width: int, scratch: Scratch, row: int) -> None:
    """Make `source[start:start + width]` row `row` of the next product's input."""
    peaks = splat(1e-20)
    for i in range(0, width, LANES):
        peaks = larger(absolute(load(source, start + i)), peaks)
    scale = largest_lane(peaks) / np.float32(32767)
    scratch.row_scales[row] = scale
    inverse = splat(1 / scale)
    for i in range(0, width, LANES):
        store_rounded(scratch.quantised, row * width + i, multiply(load(source, start + i), inverse))


@kernel
def rms_norm(source: Floats, start: int, gains: Floats, epsilon: float, out: Floats, out_start: int) -> None:
    squares = splat(0.0)
    for i in range(0, len(gains), LANES):
        value = load(source, start + i)
        squares = fma(value, value, squares)
    factor = splat(1 / math.sqrt(sum_lanes(squares) / len(gains) + epsilon))
    for i in range(0, len(gains), LANES):
        store(out, out_start + i, multiply(multiply(load(source, start + i), factor), load(gains, i)))


@kernel
def _rotate(qkv: Floats, start: int, rotation: Floats) -> None:
    half = len(rotation) // 2
    for i in range(0, half, LANES):
        cosine, sine = load(rotation, i), load(rotation, half + i)
        low, high = load(qkv, start + i), load(qkv, start + half + i)
        store(qkv, start + i, subtract(multiply(low, cosine), multiply(high, sine)))
        store(qkv, start + half + i, add(multiply(high, cosine), multiply(low, sine)))


@kernel
def place_heads(shape: Shape, model: Model, rows: Rows, scratch: Scratch, layer: int, row: int) -> None:
    """Finish a row's queries, keys and values, and put each where attention reads it."""
    size, qkv = shape.head_size, scratch.wide
    start = row * (shape.heads + 2 * shape.kv_heads) * size
    bias = model.qkv_bias[layer]
    for i in range(0, len(bias), LANES):
        store(qkv, start + i, add(load(qkv, start + i), load(bias, i)))
    for head in range(shape.heads + shape.kv_heads):
        at = start + head * size
        gains = model.head_norms[2 * layer + (head >= shape.heads)]
        if len(gains):
            rms_norm(qkv, at, gains, model.epsilon, qkv, at)
        _rotate(qkv, at, model.rotations[rows.positions[row]])

    group = shape.heads // shape.kv_heads
    scale = splat(LOG2_E / math.sqrt(size))
    for kv_head in range(shape.kv_heads):
        source, target = start + kv_head * group * size, (kv_head * len(rows.positions) + row) * group * size
        for i in range(0, group * size, LANES):
            store(scratch.queries, target + i, multiply(load(qkv, source + i), scale))

    if rows.slots[row] < 0:
        return
    page, place = model.pool[layer, rows.slots[row] // PAGE], rows.slots[row] % PAGE
    for kv_head in range(shape.kv_heads):
        key = start + (shape.heads + kv_head) * size
        value = key + shape.kv_heads * size
        keys = kv_head * 2 * PAGE * size + place // PANEL * size * PANEL + place % PANEL
        values = (kv_head * 2 + 1) * PAGE * size + place * PANEL
        for i in range(0, size, LANES):
            store_halves(page, keys + i * PANEL, PANEL, load(qkv, key + i))
            store_halves(page, values + i // PANEL * PAGE * PANEL + i % PANEL, 1, load(qkv, value + i))
