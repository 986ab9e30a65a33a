"""Attention over float16 pages.

Each block of BLOCK positions gets a softmax of its own, and the blocks are merged from first to last. The arithmetic
is the same whether one task merges them all, as in prefill, or each block is a task, as in decode.
"""

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E, softcap, times_sigmoid
from warmchat.runners.cpu.kernels.attention_tile import half_tile
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import (
    END_BLOCK,
    FIRST_BLOCK,
    FIRST_PARTIAL,
    FIRST_POSITION,
    FIRST_TOKEN,
    PAGE_TABLE,
    PARTIALS_PER_TOKEN,
    TOKEN_COUNT,
    Batch,
    Floats,
    Model,
    Scratch,
)
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, LANES, PAGE, PANEL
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

LOWEST_SCORE = -1e30  # the top score of no keys; finite, so that differences are never NaN
RESULTS = ATTENTION_ROWS * BLOCK  # where a tile's results follow its scores in a thread's private memory


@kernel
def _merge(partials: Floats, into: int, source: Floats, start: int, size: int) -> None:
    """Merge the partial result at `source[start]` into the one at `partials[into]`, as an online softmax does."""
    old_top, new_top = load(partials, into + size), load(source, start + size)
    top = larger(old_top, new_top)
    old, new = exp2(subtract(old_top, top)), exp2(subtract(new_top, top))
    for i in range(0, size + 2 * LANES, LANES):
        store(partials, into + i, fma(load(partials, into + i), old, multiply(load(source, start + i), new)))
    store(partials, into + size, top)


@kernel
def _softmax(private: Floats, scores: int, length: int, low: int, high: int, result: int) -> None:
    """Turn `length` scores into weights that are zero outside `low:high`, and note their top and sum at `result`."""
    for i in range(min(low, length)):
        private[scores + i] = -np.inf
    for i in range(max(high, 0), length):
        private[scores + i] = -np.inf
    left, right = splat(LOWEST_SCORE), splat(LOWEST_SCORE)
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
def _weigh(private: Floats, scores: int, length: int, slot: int, lag: int, low: int, result: int) -> None:
    """Take the softmax of the scores that the token in `slot` sees, from `low` on.

    A leaf's own score takes part from the position that the leaf stands for, so that each sum runs in the same order as
    if it lay there. Its weight then goes back to the slot that holds its value.
    """
    own, is_leaf = slot - lag, lag > 0 and 0 <= slot < length
    if is_leaf:
        private[scores + own] = private[scores + slot]
    _softmax(private, scores, length, low, own + 1, result)
    if is_leaf:
        private[scores + slot], private[scores + own] = private[scores + own], 0


@kernel
def attend(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, private: Floats) -> None:
    """Run one item for one KV head. The query heads of its group share each read of a page."""
    item, kv_head = batch.items[task // op["key_heads"]], task % op["key_heads"]
    size, group = op["key_size"], op["heads"] // op["key_heads"]
    record, window, pool = size + 2 * LANES, op["window"], model.pool[0, op["kv_start"] :]
    queries = (kv_head * len(batch.slots) + item[FIRST_TOKEN]) * group * size
    count, position = item[TOKEN_COUNT] * group, item[FIRST_POSITION]
    lags = batch.lags[item[FIRST_TOKEN] :]
    keys, values = kv_head * 2 * PAGE * size, (kv_head * 2 + 1) * PAGE * size

    for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
        for first in range(0, count, ATTENTION_ROWS):
            height = min(ATTENTION_ROWS, count - first)
            lowest = position + first // group
            for token in range(first // group, (first + height - 1) // group + 1):
                lowest = min(lowest, position + token - lags[token])
            start = max(block * BLOCK, lowest + 1 - window) // PAGE * PAGE
            end = min((block + 1) * BLOCK, position + (first + height - 1) // group + 1)
            page, pages = item[PAGE_TABLE] + start // PAGE, max(0, (end - start + PAGE - 1) // PAGE)

            # Reading keys prefetches their values, and reading values prefetches the next task's keys.
            for i in range(0, pages * PAGE, PANEL):
                half_tile(
                    height, scratch.queries, queries + first * size, size,
                    pool, keys + i % PAGE * size, batch.pages, page + i // PAGE, 1, size, PAGE * size,
                    private, i, BLOCK,
                )  # fmt: skip
            for i in range(height):
                token = (first + i) // group
                if op["softcap"]:
                    for j in range(i * BLOCK, i * BLOCK + pages * PAGE, LANES):
                        store(private, j, softcap(load(private, j), op["softcap"] * LOG2_E))
                slot, result = position + token - start, RESULTS + i * record + size
                low = max(slot - lags[token] + 1 - window, op["first_position"] - start)
                _weigh(private, i * BLOCK, pages * PAGE, slot, lags[token], low, result)
            ahead = PAGE * size
            if kv_head == op["key_heads"] - 1 and page + pages < len(batch.pages):
                ahead = batch.pages[page + pages] - batch.pages[page] - values
            for i in range(0, size, PANEL):
                half_tile(
                    height, private, 0, BLOCK,
                    pool, values + i * PAGE, batch.pages, page, pages, PAGE, ahead,
                    private, RESULTS + i, record,
                )  # fmt: skip

            for i in range(height):
                token, head = (first + i) // group, kv_head * group + (first + i) % group
                partial = item[FIRST_PARTIAL] + token * item[PARTIALS_PER_TOKEN]
                into, result = (partial * op["heads"] + head) * record, RESULTS + i * record
                if block == item[FIRST_BLOCK]:
                    for j in range(0, record, LANES):
                        store(scratch.partials, into + j, load(private, result + j))
                else:
                    _merge(scratch.partials, into, private, result, size)


@kernel
def merge_partials(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, out: Floats) -> None:
    """Merge a token's partial results, and write its attention output to `out`."""
    size, partials = op["key_size"], scratch.partials
    record, first = size + 2 * LANES, batch.partial_starts[token]
    for head in range(op["heads"]):
        into = (first * op["heads"] + head) * record
        for partial in range(first + 1, batch.partial_starts[token + 1]):
            _merge(partials, into, partials, (partial * op["heads"] + head) * record, size)
        total = load(partials, into + size + LANES)
        if op["vector"] != ABSENT:
            sink = splat(model.vectors[op["vector"] + head] * LOG2_E)
            total = add(total, exp2(subtract(sink, load(partials, into + size))))
        inverse = divide(splat(1.0), total)
        for i in range(0, size, LANES):
            result = multiply(load(partials, into + i), inverse)
            if op["gates_at"] != ABSENT:
                gate = load(scratch.product, token * op["result_width"] + op["gates_at"] + head * size + i)
                result = times_sigmoid(result, gate)
            store(out, head * size + i, result)
