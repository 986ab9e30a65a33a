"""Attention over the page pool, for a ragged batch.

An item is a few consecutive tokens of one sequence against one range of its keys. A long history is split over several
items, so that one sequence can keep the whole device busy, and `merge` then joins their partial results.
"""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.launch import wait_for_inputs

LOWEST_SCORE = tl.constexpr(-1e30)  # the top score of no keys; finite, so that differences are never NaN
ITEM_FIELDS = tl.constexpr(6)  # first token, tokens, the first one's position, page table, first key, end of keys
TOKEN_FIELDS = tl.constexpr(3)  # first item, items, place among the item's tokens


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,  # [token, head, SIZE], with the strides given
    keys: tl.tensor,  # [page, KV head, PAGE, SIZE], with PAGE_STRIDE between pages
    values: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    partials: tl.tensor,  # [item, KV head, HEIGHT, SIZE]
    log_sums: tl.tensor,  # [item, KV head, HEIGHT]
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head, which share each read of a key
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, rounded up to a power of two
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEIGHT: tl.constexpr,  # tokens times GROUP, at most
    KEYS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    item, kv_head = tl.program_id(0), tl.program_id(1)
    fields = items + item * ITEM_FIELDS
    count = tl.load(fields + 1)
    if count > 0:
        first_position, table = tl.load(fields + 2), tables + tl.load(fields + 3)
        start = tl.maximum(tl.load(fields + 4), first_position - window + 1)
        end = tl.minimum(tl.load(fields + 5), first_position + count)

        rows, dims = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
        is_query = (rows < count * GROUP)[:, None] & (dims < SIZE)[None, :]
        query_at = (tl.load(fields) + rows // GROUP) * token_stride + (kv_head * GROUP + rows % GROUP) * head_stride
        query = tl.load(queries + query_at[:, None] + dims[None, :], is_query, other=0.0)
        position = first_position + rows // GROUP

        row_max = tl.full([HEIGHT], LOWEST_SCORE, tl.float32)
        total = tl.zeros([HEIGHT], tl.float32)
        result = tl.zeros([HEIGHT, WIDTH], tl.float32)
        # Pages are looked up one iteration early, so that the compiler can fetch their keys during the products.
        at = start + tl.arange(0, KEYS)
        next_pages = tl.load(table + at // PAGE, at < end, other=0)
        for first in range(start, end, KEYS):
            at = first + tl.arange(0, KEYS)
            page = next_pages.to(tl.int64)
            next_pages = tl.load(table + (at + KEYS) // PAGE, at + KEYS < end, other=0)
            place = (page * PAGE_STRIDE + (kv_head * PAGE + at % PAGE) * SIZE)[:, None] + dims[None, :]
            is_key = (at < end)[:, None] & (dims < SIZE)[None, :]  # what lies beyond may be NaN
            scores = tl.dot(query, tl.trans(tl.load(keys + place, is_key, other=0.0)), input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            distance = position[:, None] - at[None, :]
            scores = tl.where((distance >= 0) & (distance < window) & (at < end)[None, :], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            value = tl.load(values + place, is_key, other=0.0)
            result = tl.dot(weights.to(value.dtype), value, result * rescale[:, None], input_precision="ieee")
            row_max, total = new_max, total * rescale + tl.sum(weights, 1)

        total = tl.maximum(total, 1e-30)
        row_at = (item * tl.num_programs(1) + kv_head) * HEIGHT + rows
        tl.store(partials + row_at[:, None] * SIZE + dims[None, :], result / total[:, None], is_query)
        tl.store(log_sums + row_at, row_max + tl.log(total), rows < count * GROUP)


@triton.jit
def merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    token_items: tl.tensor,
    sinks: tl.tensor,  # [head]: a score that takes weight and has no value; or None
    gates: tl.tensor,  # [token, head, SIZE], with the stride given: their sigmoids multiply the results; or None
    out: tl.tensor,  # [token, head, SIZE]
    gate_stride: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPLITS: tl.constexpr,  # items for one token, at most
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    fields, split, dims = token_items + token * TOKEN_FIELDS, tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    is_split = split < tl.load(fields + 1)
    block = (tl.load(fields) + split) * (heads // GROUP) + head // GROUP
    row_at = block * HEIGHT + tl.load(fields + 2) * GROUP + head % GROUP
    log_sum = tl.load(log_sums + row_at, is_split, other=float("-inf"))
    sink = tl.load(sinks + head).to(tl.float32) if sinks is not None else LOWEST_SCORE
    row_max = tl.maximum(tl.max(log_sum, 0), sink)
    weights = tl.exp(log_sum - row_max)
    is_value = is_split[:, None] & (dims < SIZE)[None, :]
    parts = tl.load(partials + row_at[:, None] * SIZE + dims[None, :], is_value, other=0.0)
    result = tl.sum(parts * weights[:, None], 0) / (tl.sum(weights, 0) + tl.exp(sink - row_max))
    if gates is not None:
        result *= tl.sigmoid(tl.load(gates + token * gate_stride + head * SIZE + dims, dims < SIZE).to(tl.float32))
    tl.store(out + (token * heads + head) * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)
