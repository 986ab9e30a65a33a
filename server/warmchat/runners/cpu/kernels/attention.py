"""Attention over float16 pages.

Each block of BLOCK positions gets a softmax of its own, and the blocks are folded from first to last. The arithmetic
is the same whether one task folds them all, as in prefill, or each block is a task, as in decode.
"""

import numpy as np

from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import (
    END_BLOCK,
    FIRST_BLOCK,
    FIRST_PARTIAL,
    FIRST_ROW,
    PAGE_TABLE,
    PARTIALS_PER_ROW,
    ROW_COUNT,
    Floats,
    Model,
    Rows,
    Scratch,
    Shape,
)
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.tiles import half_tile
from warmchat.runners.cpu.kernels.vector import (
    add,
    divide,
    exp2,
    fma,
    larger,
    largest_lane,
    load,
    multiply,
    splat,
    store,
    subtract,
    sum_lanes,
)

NOTHING = -1e30  # the top score of no keys; finite, so that differences are never NaN
RESULTS = ATTENTION_ROWS * BLOCK  # where a tile's results follow its scores in a thread's private memory


@kernel
def _fold(partials: Floats, into: int, source: Floats, start: int, size: int) -> None:
    """Fold one partial result into another."""
    old_top, new_top = load(partials, into + size), load(source, start + size)
    top = larger(old_top, new_top)
    old, new = exp2(subtract(old_top, top)), exp2(subtract(new_top, top))
    for i in range(0, size + 2 * LANES, LANES):
        store(partials, into + i, fma(load(partials, into + i), old, multiply(load(source, start + i), new)))
    store(partials, into + size, top)


@kernel
def _soften(private: Floats, scores: int, length: int, low: int, high: int, result: int) -> None:
    """Turn `length` scores into weights that are zero outside `low:high`, and note their top and sum at `result`."""
    for i in range(min(low, length)):
        private[scores + i] = -np.inf
    for i in range(max(high, 0), length):
        private[scores + i] = -np.inf
    left, right = splat(NOTHING), splat(NOTHING)
    for i in range(scores, scores + length, 2 * LANES):
        left, right = larger(load(private, i), left), larger(load(private, i + LANES), right)
    top = splat(largest_lane(larger(left, right)))
    total = splat(0.0)
    for i in range(scores, scores + length, LANES):
        weight = exp2(subtract(load(private, i), top))
        store(private, i, weight)
        total = add(total, weight)
    store(private, result, top)
    store(private, result + LANES, splat(sum_lanes(total)))


@kernel
def attend(shape: Shape, model: Model, rows: Rows, scratch: Scratch, layer: int, task: int, private: Floats) -> None:
    """Run one item for one KV head. The query heads of its group share each read of a page."""
    item, kv_head = rows.items[task // shape.kv_heads], task % shape.kv_heads
    size, group = shape.head_size, shape.heads // shape.kv_heads
    record, window, pool = size + 2 * LANES, model.windows[layer], model.pool[layer]
    queries = (kv_head * len(rows.positions) + item[FIRST_ROW]) * group * size
    count, position = item[ROW_COUNT] * group, rows.positions[item[FIRST_ROW]]
    keys, values = kv_head * 2 * PAGE * size, (kv_head * 2 + 1) * PAGE * size

    for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
        for first in range(0, count, ATTENTION_ROWS):
            height = min(ATTENTION_ROWS, count - first)
            start = max(block * BLOCK, position + first // group + 1 - window) // PAGE * PAGE
            end = min((block + 1) * BLOCK, position + (first + height - 1) // group + 1)
            page, pages = item[PAGE_TABLE] + start // PAGE, max(0, (end - start + PAGE - 1) // PAGE)

            # Reading keys prefetches their values, and reading values prefetches the next task's keys.
            for i in range(0, pages * PAGE, PANEL):
                half_tile(
                    height, scratch.queries, queries + first * size, size,
                    pool, keys + i % PAGE * size, rows.pages, page + i // PAGE, 1, size, PAGE * size,
                    private, i, BLOCK,
                )  # fmt: skip
            for i in range(height):
                seen = position + (first + i) // group + 1 - start
                _soften(private, i * BLOCK, pages * PAGE, seen - window, seen, RESULTS + i * record + size)
            ahead = PAGE * size
            if kv_head == shape.kv_heads - 1 and page + pages < len(rows.pages):
                ahead = rows.pages[page + pages] - rows.pages[page] - values
            for i in range(0, size, PANEL):
                half_tile(
                    height, private, 0, BLOCK,
                    pool, values + i * PAGE, rows.pages, page, pages, PAGE, ahead,
                    private, RESULTS + i, record,
                )  # fmt: skip

            for i in range(height):
                row, head = (first + i) // group, kv_head * group + (first + i) % group
                partial = item[FIRST_PARTIAL] + row * item[PARTIALS_PER_ROW]
                into, result = (partial * shape.heads + head) * record, RESULTS + i * record
                if block == item[FIRST_BLOCK]:
                    for j in range(0, record, LANES):
                        store(scratch.partials, into + j, load(private, result + j))
                else:
                    _fold(scratch.partials, into, private, result, size)


@kernel
def gather_heads(shape: Shape, rows: Rows, scratch: Scratch, row: int, out: Floats) -> None:
    """Fold a row's partial results, and write its attention output to `out`."""
    size, partials = shape.head_size, scratch.partials
    record, first = size + 2 * LANES, rows.partial_starts[row]
    for head in range(shape.heads):
        into = (first * shape.heads + head) * record
        for partial in range(first + 1, rows.partial_starts[row + 1]):
            _fold(partials, into, partials, (partial * shape.heads + head) * record, size)
        inverse = divide(splat(1.0), load(partials, into + size + LANES))
        for i in range(0, size, LANES):
            store(out, head * size + i, multiply(load(partials, into + i), inverse))
