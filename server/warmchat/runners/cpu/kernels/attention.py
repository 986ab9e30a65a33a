"""Attention over pages of integer codes.

Each block of BLOCK positions gets a softmax of its own, and the blocks are merged from first to last. The arithmetic
is the same whether one task merges them all, as in prefill, or each block is a task, as in decode.
"""

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E, Vector, times_sigmoid
from warmchat.runners.cpu.kernels.attention_tile import multiply_codes
from warmchat.runners.cpu.kernels.gather import gather_block
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.kv_codes import KEY_SCALES, KEYS, VALUE_SCALES, padded
from warmchat.runners.cpu.kernels.layout import (
    BLOCK_KEY_SCALES,
    BLOCK_VALUE_SCALES,
    END_BLOCK,
    FIRST_BLOCK,
    FIRST_PARTIAL,
    FIRST_POSITION,
    FIRST_SEEN,
    FIRST_TOKEN,
    OWN_PLACE,
    OWN_SLOT,
    PAGE_TABLE,
    PARTIAL,
    PARTIALS_PER_TOKEN,
    ROW_STATISTICS,
    SCORES,
    STATISTICS,
    STEP,
    SUMS,
    TOKEN_COUNT,
    TOP,
    TOTAL,
    WEIGHTS,
    Batch,
    Floats,
    Halves,
    Ints,
    KvBlock,
    Model,
    Scratch,
)
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.softmax import find_scores, weigh
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, CACHE_LINE, LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import (
    add,
    divide,
    exp2,
    fma,
    larger,
    load,
    load_bfloats,
    load_ints,
    multiply,
    prefetch,
    splat,
    store,
    subtract,
    sum_lanes,
    whole_exp2,
)

SOFTMAX_PREFETCH = 2 * KEYS  # of each page, before each of a softmax's two passes
# For `multiply_codes`. They are int64, as Numba would compile its caller again for each Python constant.
KEY_PANELS_SHIFT, ALL_PANELS_SHIFT, ONE_PIECE = np.array([(PAGE // PANEL).bit_length() - 1, 32, 1], np.int64)
WEIGHTS_STRIDE, VALUES_STRIDE, VALUE_PAIRS = np.array([BLOCK, PAGE * PANEL, PAGE // 2], np.int64)


@kernel
def record_size(op: Operation) -> int:
    """Of a partial result; see `Scratch.partials`."""
    return padded(op["value_size"]) + 2 * LANES


@kernel
def _merge_statistics(partials: Floats, at: int, source: Floats, start: int) -> tuple[Vector, Vector]:
    """Merge two partial results' tops and totals, as an online softmax does. Returns the factors for their values."""
    old_top, new_top = load(partials, at + TOP), load(source, start + TOP)
    top = larger(old_top, new_top)
    old, new = whole_exp2(subtract(old_top, top)), whole_exp2(subtract(new_top, top))
    store(partials, at + TOP, top)
    store(partials, at + TOTAL, fma(load(partials, at + TOTAL), old, multiply(load(source, start + TOTAL), new)))
    return old, new


@kernel
def _multiply(
    height: int, rows: Halves, stride: int, matrix: Halves, is_int8: int, pages: Ints, ahead: Halves, pages_ahead: Ints,
    panels: int, panel_stride: int, page_shift: int, pieces: int, depth: int, out: Floats,
) -> None:  # fmt: skip
    """The only copy of the unrolled tiles, as they are slow to compile."""
    multiply_codes(
        height, rows, stride, matrix, is_int8, pages, ahead, pages_ahead,
        panels, panel_stride, page_shift, pieces, depth, out,
    )  # fmt: skip


@kernel
def _prefetch_starts(keys: Halves, pages: Ints, count: int, offset: int) -> None:
    """Keep the memory busy during a softmax, with the scales and the first keys of so many pages."""
    for page in range(count):
        for i in range(offset, offset + SOFTMAX_PREFETCH, CACHE_LINE // 2):
            prefetch(keys, pages[page] + i)


@kernel
def _keep_results(op: Operation, private: Floats, rows: Ints, partials: Floats, is_first: bool) -> None:
    """Make each row's weighted values its partial result, or merge them into that."""
    size = padded(op["value_size"])
    for row in range(len(rows)):
        into, statistics = rows[row, PARTIAL] * record_size(op), STATISTICS + row * ROW_STATISTICS
        step, old, new = splat(private[statistics + STEP]), splat(0.0), splat(0.0)
        if is_first:
            store(partials, into + size + TOP, load(private, statistics + TOP))
            store(partials, into + size + TOTAL, load(private, statistics + TOTAL))
        else:
            old, new = _merge_statistics(partials, into + size, private, statistics)
        for i in range(0, size, LANES):
            result = multiply(load_ints(private, SUMS + (i // BLOCK * ATTENTION_ROWS + row) * BLOCK + i % BLOCK), step)
            store(partials, into + i, result if is_first else fma(load(partials, into + i), old, multiply(result, new)))


@kernel
def attend_block(
    op: Operation, queries: Halves, query_scales: Floats, query_rows: Ints, kv: KvBlock, start: int, pages: int,
    upcoming: KvBlock, private: Floats, partials: Floats, is_first: bool,
) -> None:  # fmt: skip
    """Attend queries to so many pages of `kv`, whose first key has the position `start`, and whose scales are read.

    `is_first` starts the queries' partial results. The last tile prefetches as many pages of `upcoming`.
    """
    size, value_size, weights = op["key_size"], op["value_size"], private[WEIGHTS:SUMS].view(np.uint16)
    for first in range(0, len(query_rows), ATTENTION_ROWS):
        rows, is_last = query_rows[first : first + ATTENTION_ROWS], first + ATTENTION_ROWS >= len(query_rows)
        seen = max(0, min(pages, (rows[-1, OWN_SLOT] - start) // PAGE + 1))

        # The first tile's keys prefetch their values, and the last tile's values prefetch the upcoming keys.
        # A gathered block is in the cache already. Where nothing is wanted, a matrix prefetches itself.
        keys_ahead, key_pages = kv.values if first == 0 and not op["keys_by_token"] else kv.keys, kv.pages
        values_ahead, value_pages = (upcoming.keys, upcoming.pages) if is_last else (kv.values, kv.pages)
        if is_last and op["keys_by_token"]:
            keys_ahead, key_pages, values_ahead = upcoming.keys, upcoming.pages, upcoming.values

        for part in range(1 + (value_size < size)):  # a latent key's rotated part has its own scale
            skip, depth, out = (value_size, size - value_size, SUMS) if part else (0, value_size, SCORES)
            _multiply(
                len(rows), queries[first * size + skip :], size, kv.keys[skip * PANEL :], kv.is_int8, kv.pages,
                keys_ahead[skip * PANEL :], key_pages,
                seen * PAGE // PANEL, padded(size) * PANEL, KEY_PANELS_SHIFT, ONE_PIECE, depth // 2, private[out:],
            )  # fmt: skip
        _prefetch_starts(upcoming.keys, upcoming.pages, pages * is_last, -KEYS)
        find_scores(op, private, rows, query_scales[first:], start, seen * PAGE)
        _prefetch_starts(upcoming.keys, upcoming.pages, pages * is_last, SOFTMAX_PREFETCH - KEYS)
        weigh(private, rows, start, seen * PAGE)
        _multiply(
            len(rows), weights, WEIGHTS_STRIDE, kv.values, kv.is_int8, kv.pages, values_ahead, value_pages,
            padded(value_size) // PANEL, VALUES_STRIDE, ALL_PANELS_SHIFT, seen, VALUE_PAIRS, private[SUMS:],
        )  # fmt: skip
        _keep_results(op, private, rows, partials, is_first)


@kernel
def _stored_block(op: Operation, head: Halves, pages: Ints) -> KvBlock:
    return KvBlock(head[KEYS:], head[KEYS + op["values_start"] :], pages, op["is_int8"])


@kernel
def _read_scales(head: Halves, pages: Ints, count: int, private: Floats) -> None:
    for i in range(0, count * PAGE, LANES):
        at = pages[i // PAGE] + i % PAGE
        store(private, BLOCK_KEY_SCALES + i, load_bfloats(head, at + KEY_SCALES))
        store(private, BLOCK_VALUE_SCALES + i, load_bfloats(head, at + VALUE_SCALES))


@kernel
def _describe_queries(op: Operation, lags: Ints, leads: Ints, item: Ints, kv_head: int, rows: Ints) -> int:
    """Fill in a row of `Scratch.query_rows` for each of the item's queries. Returns the first position seen."""
    group, lowest = op["heads"] // op["key_heads"], item[FIRST_POSITION]
    for token in range(item[TOKEN_COUNT]):
        slot, lag = item[FIRST_POSITION] + token, lags[item[FIRST_TOKEN] + token]
        last = slot + leads[item[FIRST_TOKEN] + token] * op["sees_spans"]
        first_seen = max(slot - lag + 1 - op["window"], op["first_position"])
        partial = (item[FIRST_PARTIAL] + token * item[PARTIALS_PER_TOKEN]) * op["heads"] + kv_head * group
        for member in range(group):
            row = rows[token * group + member]
            row[FIRST_SEEN], row[OWN_PLACE], row[OWN_SLOT], row[PARTIAL] = (
                first_seen,
                last - lag,
                last,
                partial + member,
            )
        lowest = min(lowest, first_seen)
    return int(lowest)


@kernel
def attend(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, thread: int) -> None:
    """Run one item for one KV head. The query heads of its group share each read of a page."""
    item, kv_head = batch.items[task // op["key_heads"]], task % op["key_heads"]
    group, private = op["heads"] // op["key_heads"], scratch.private[thread]
    pool, table = model.pool[0, op["kv_start"] :], batch.pages[item[PAGE_TABLE] :]
    head, query = pool[kv_head * op["head_stride"] :], (kv_head * len(batch.slots) + item[FIRST_TOKEN]) * group
    queries, query_scales = scratch.queries[query * op["key_size"] :], scratch.query_scales[query:]
    rows = scratch.query_rows[thread, : item[TOKEN_COUNT] * group]
    lowest = _describe_queries(op, batch.lags, batch.leads, item, kv_head, rows)
    end = rows[-1, OWN_SLOT] + 1

    for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
        is_first = block == item[FIRST_BLOCK]
        start = max(block * BLOCK, lowest) // PAGE * PAGE
        pages = max(0, (min((block + 1) * BLOCK, end) - start + PAGE - 1) // PAGE)
        if not pages and not is_first:
            continue
        kv = upcoming = _stored_block(op, head, table[start // PAGE :])
        _read_scales(head, kv.pages, pages, private)

        # The last tile prefetches the block that this thread is likely to read next, in this task or the one after it.
        next_head, next_pages = head, table[(block + 1) * BLOCK // PAGE :]
        if item[END_BLOCK] == item[FIRST_BLOCK] + 1:
            next_head = pool[(kv_head + 1) % op["key_heads"] * op["head_stride"] :]
            next_pages = kv.pages if kv_head + 1 < op["key_heads"] else next_pages
        if len(next_pages) >= pages:
            upcoming = _stored_block(op, next_head, next_pages)
        if op["keys_by_token"]:
            gathered = KvBlock(scratch.gathered[thread, 0], scratch.gathered[thread, 1], scratch.gathered_pages, 0)
            gather_block(op, head, kv.pages, PAGE, pages, gathered)
            kv = gathered
        attend_block(op, queries, query_scales, rows, kv, start, pages, upcoming, private, scratch.partials, is_first)


@kernel
def merge_partials(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, out: Floats) -> None:
    """Merge a token's partial results, and write its attention output to `out`."""
    size, record, partials, first = op["value_size"], record_size(op), scratch.partials, batch.partial_starts[token]
    top, gates = record - 2 * LANES, scratch.product[token * op["result_width"] :]
    for head in range(op["heads"]):
        into = (first * op["heads"] + head) * record
        for partial in range(first + 1, batch.partial_starts[token + 1]):
            other = (partial * op["heads"] + head) * record
            old, new = _merge_statistics(partials, into + top, partials, other + top)
            for i in range(0, size, LANES):
                store(partials, into + i, fma(load(partials, into + i), old, multiply(load(partials, other + i), new)))
        total = splat(sum_lanes(load(partials, into + top + TOTAL)))
        if op["vector"] != ABSENT:
            sink = splat(model.vectors[op["vector"] + head] * LOG2_E)
            total = add(total, exp2(subtract(sink, load(partials, into + top + TOP))))
        inverse = divide(splat(1.0), total)
        for i in range(0, size, LANES):
            result = multiply(load(partials, into + i), inverse)
            if op["gates_heads"]:
                result = times_sigmoid(result, splat(gates[op["gates_at"] + head]))
            elif op["gates_at"] != ABSENT:
                result = times_sigmoid(result, load(gates, op["gates_at"] + head * size + i))
            store(out, head * size + i, result)
