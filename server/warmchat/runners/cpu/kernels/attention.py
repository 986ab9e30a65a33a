"""Attention over float16 pages.

Each block of BLOCK positions gets a softmax of its own, and the blocks are merged from first to last. The arithmetic
is the same whether one task merges them all, as in prefill, or each block is a task, as in decode.
"""

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E, softcap, times_sigmoid
from warmchat.runners.cpu.kernels.attention_tile import half_tile, transpose_keys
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
    Halves,
    Ints,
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
def padded(size: int) -> int:
    return size + -size % PANEL


@kernel
def record_size(op: Operation) -> int:
    """Of a partial result; see `Scratch.partials`."""
    return padded(op["value_size"]) + 2 * LANES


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
def softmax(private: Floats, scores: int, length: int, low: int, high: int, result_end: int) -> None:
    """Turn `length` scores into weights that are zero outside `low:high`, and end a result with their top and sum."""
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
    store(private, result_end - 2 * LANES, top)
    store(private, result_end - LANES, splat(sum_lanes(total)))


@kernel
def _weigh(private: Floats, scores: int, length: int, slot: int, lag: int, low: int, result_end: int) -> None:
    """Take the softmax of the scores that the token in `slot` sees, from `low` on.

    A leaf's own score takes part from the position that the leaf stands for, so that each sum runs in the same order as
    if it lay there. Its weight then goes back to the slot that holds its value.
    """
    own, is_leaf = slot - lag, lag > 0 and 0 <= slot < length
    if is_leaf:
        private[scores + own] = private[scores + slot]
    softmax(private, scores, length, low, own + 1, result_end)
    if is_leaf:
        private[scores + slot], private[scores + own] = private[scores + own], 0


@kernel
def gather_keys(
    op: Operation,
    scratch: Scratch,
    pool: Halves,
    offset: int,
    pieces: Ints,
    first: int,
    depth: int,
    pages: int,
    out: Halves,
) -> None:
    """Turn so many pages' worth of keys that lie by token, in pieces of `depth` tokens, into keys for `score_keys`."""
    size = padded(op["key_size"])
    for token in range(0, pages * PAGE, PANEL):
        start = scratch.gathered_pages[token // PAGE] + token % PAGE * size
        transpose_keys(pool, offset, pieces, first, depth, token, size // PANEL, out, start)


@kernel
def score_keys(
    op: Operation, scratch: Scratch, query: int, height: int,
    pool: Halves, offset: int, pages: Ints, first: int, count: int, ahead: int, private: Floats,
) -> None:  # fmt: skip
    """Write the scores of `height` queries for the keys of `count` pages, as [query, BLOCK]."""
    size = op["key_size"]
    for i in range(0, count * PAGE, PANEL):
        half_tile(
            height, scratch.queries, query * size, size,
            pool, offset + i % PAGE * padded(size), pages, first + i // PAGE, 1, size, ahead,
            private, i, BLOCK,
        )  # fmt: skip


@kernel
def sum_values(
    op: Operation, height: int,
    pool: Halves, offset: int, pieces: Ints, first: int, count: int, depth: int, ahead: int, private: Floats,
) -> None:  # fmt: skip
    """Weight the values of `count` pieces of `depth` tokens by a tile's softmax, and write the sums at RESULTS."""
    for i in range(0, op["value_size"], PANEL):
        half_tile(
            height, private, 0, BLOCK,
            pool, offset + i * PAGE, pieces, first, count, depth, ahead,
            private, RESULTS + i, record_size(op),
        )  # fmt: skip


@kernel
def keep_result(
    op: Operation, scratch: Scratch, item: Ints, token: int, head: int, block: int, private: Floats, row: int
) -> None:
    """Make a row of a tile's results the partial result of an item's token, or merge it into that."""
    record, partial = record_size(op), item[FIRST_PARTIAL] + token * item[PARTIALS_PER_TOKEN]
    into, result = (partial * op["heads"] + head) * record, RESULTS + row * record
    if block == item[FIRST_BLOCK]:
        for i in range(0, record, LANES):
            store(scratch.partials, into + i, load(private, result + i))
    else:
        _merge(scratch.partials, into, private, result, record - 2 * LANES)


@kernel
def attend(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, thread: int) -> None:
    """Run one item for one KV head. The query heads of its group share each read of a page."""
    item, kv_head = batch.items[task // op["key_heads"]], task % op["key_heads"]
    group, record, window = op["heads"] // op["key_heads"], record_size(op), op["window"]
    pool, private, gathered = model.pool[0, op["kv_start"] :], scratch.private[thread], scratch.gathered_keys[thread]
    queries = (kv_head * len(batch.slots) + item[FIRST_TOKEN]) * group
    count, position = item[TOKEN_COUNT] * group, item[FIRST_POSITION]
    lags, leads = batch.lags[item[FIRST_TOKEN] :], batch.leads[item[FIRST_TOKEN] :]
    keys = kv_head * op["head_stride"]
    values = keys + op["values_start"]

    for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
        if op["keys_by_token"]:  # such a layer has no window, and sees no spans
            pages = (min(BLOCK, position + item[TOKEN_COUNT] - block * BLOCK) + PAGE - 1) // PAGE
            gather_keys(
                op, scratch, pool, keys, batch.pages, item[PAGE_TABLE] + block * BLOCK // PAGE, PAGE, pages, gathered
            )
        for first in range(0, count, ATTENTION_ROWS):
            height = min(ATTENTION_ROWS, count - first)
            lowest, last = position + first // group, (first + height - 1) // group
            for token in range(first // group, last + 1):
                lowest = min(lowest, position + token - lags[token])
            start = max(block * BLOCK, lowest + 1 - window) // PAGE * PAGE
            end = min((block + 1) * BLOCK, position + last + leads[last] * op["sees_spans"] + 1)
            page, pages = item[PAGE_TABLE] + start // PAGE, max(0, (end - start + PAGE - 1) // PAGE)

            # Reading keys prefetches their values, and reading values prefetches the next task's keys.
            if op["keys_by_token"]:
                score_keys(
                    op, scratch, queries + first, height, gathered, 0, scratch.gathered_pages, 0, pages, 0, private
                )
            else:
                score_keys(
                    op, scratch, queries + first, height, pool, keys, batch.pages, page, pages, values - keys, private
                )
            for i in range(height):
                token = (first + i) // group
                if op["softcap"]:
                    for j in range(i * BLOCK, i * BLOCK + pages * PAGE, LANES):
                        store(private, j, softcap(load(private, j), op["softcap"] * LOG2_E))
                slot, lead = position + token - start, leads[token] * op["sees_spans"]
                low = max(slot - lags[token] + 1 - window, op["first_position"] - start)
                _weigh(private, i * BLOCK, pages * PAGE, slot + lead, lags[token], low, RESULTS + (i + 1) * record)
            ahead = op["head_stride"] - op["values_start"]
            if kv_head == op["key_heads"] - 1 and page + pages < len(batch.pages):
                ahead = batch.pages[page + pages] - batch.pages[page] - values
            sum_values(op, height, pool, values, batch.pages, page, pages, PAGE, ahead, private)
            for i in range(height):
                keep_result(
                    op, scratch, item, (first + i) // group, kv_head * group + (first + i) % group, block, private, i
                )


@kernel
def merge_partials(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, out: Floats) -> None:
    """Merge a token's partial results, and write its attention output to `out`."""
    size, record, partials, first = op["value_size"], record_size(op), scratch.partials, batch.partial_starts[token]
    top, gates = record - 2 * LANES, scratch.product[token * op["result_width"] :]
    for head in range(op["heads"]):
        into = (first * op["heads"] + head) * record
        for partial in range(first + 1, batch.partial_starts[token + 1]):
            _merge(partials, into, partials, (partial * op["heads"] + head) * record, top)
        total = load(partials, into + top + LANES)
        if op["vector"] != ABSENT:
            sink = splat(model.vectors[op["vector"] + head] * LOG2_E)
            total = add(total, exp2(subtract(sink, load(partials, into + top))))
        inverse = divide(splat(1.0), total)
        for i in range(0, size, LANES):
            result = multiply(load(partials, into + i), inverse)
            if op["gates_heads"]:
                result = times_sigmoid(result, splat(gates[op["gates_at"] + head]))
            elif op["gates_at"] != ABSENT:
                result = times_sigmoid(result, load(gates, op["gates_at"] + head * size + i))
            store(out, head * size + i, result)
