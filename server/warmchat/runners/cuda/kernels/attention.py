"""Attention over the page pool, for a ragged batch.

An item is a few consecutive tokens of one sequence against one range of its keys. A long history is split over several
items, so that one sequence can keep the whole device busy, and `merge` then joins their partial results.

With latent attention, `keys` holds only the rotated part of each key, and `values` the latent, which is both the rest
of the key and the value. The pages have one KV head, which every group of query heads reads.

With an indexer, an item has one token, and its range counts only the keys that were chosen for that token.
"""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.launch import wait_for_inputs

LOWEST_SCORE = tl.constexpr(-1e30)  # the top score of no keys; finite, so that differences are never NaN
ITEM_FIELDS = tl.constexpr(6)  # first token, tokens, the first one's position, page table, first key, end of keys
TOKEN_FIELDS = tl.constexpr(3)  # first item, items, place among the item's tokens


@triton.jit(do_not_specialize=["tokens", "window"])
def attend(
    queries: tl.tensor,  # [token, head, SIZE], with the strides given
    latent_queries: tl.tensor,  # [head, token, VALUE_SIZE]: the part that multiplies the latent; or None
    keys: tl.tensor,  # [page, KV head, PAGE, SIZE], with PAGE_STRIDE between pages
    values: tl.tensor,  # likewise, with VALUE_SIZE
    items: tl.tensor,
    tables: tl.tensor,
    leads: tl.tensor,  # [token]: how many later tokens it sees; or None
    chosen: tl.tensor,  # [token, CHOSEN + 1], from `indexer.choose_groups`, in place of `tables`; or None
    partials: tl.tensor,  # [item, KV head, HEIGHT, VALUE_SIZE]
    log_sums: tl.tensor,  # [item, KV head, HEIGHT]
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    CAPPED: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head, which share each read of a key
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, rounded up to a power of two
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    RUN: tl.constexpr,  # the tokens that an entry of the table stands for: a page, or an indexer's group
    CHOSEN: tl.constexpr,
    HEIGHT: tl.constexpr,  # tokens times GROUP, at most
    KEYS: tl.constexpr,
    RELOADS_QUERY: tl.constexpr,  # for each tile of keys, so that it does not stay in shared memory beside a latent
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    item, kv_head = tl.program_id(0), tl.program_id(1)
    fields = items + item * ITEM_FIELDS
    count = tl.load(fields + 1)
    if count > 0:
        first_token, first_position = tl.load(fields), tl.load(fields + 2)
        if chosen is None:
            table = tables + tl.load(fields + 3)
        else:  # the token is the last of its chosen keys
            table, length = chosen + first_token * (CHOSEN + 1), first_position + 1
            first_position = tl.minimum(length // RUN, CHOSEN) * RUN + length % RUN - 1

        rows, dims, value_dims = tl.arange(0, HEIGHT), tl.arange(0, WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
        is_row, token, head = rows < count * GROUP, first_token + rows // GROUP, kv_head * GROUP + rows % GROUP
        is_result = is_row[:, None] & (value_dims < VALUE_SIZE)
        query_at = (token * token_stride + head * head_stride)[:, None] + dims
        query = tl.load(queries + query_at, is_row[:, None] & (dims < SIZE), other=0.0)
        if latent_queries is None:
            first_row = kv_head * PAGE
        else:
            first_row, latent_at = 0, (head * tokens + token)[:, None] * VALUE_SIZE + value_dims
            latent_query = tl.load(latent_queries + latent_at, is_result, other=0.0)
        position = first_position + rows // GROUP
        last_seen, reach = position, first_position + count
        if leads is not None:
            last_seen += tl.load(leads + token, is_row, other=0)
            reach += tl.load(leads + first_token + count - 1)
        start, end = (
            tl.maximum(tl.load(fields + 4), first_position - window + 1),
            tl.minimum(tl.load(fields + 5), reach),
        )

        row_max = tl.full([HEIGHT], LOWEST_SCORE, tl.float32)
        total = tl.zeros([HEIGHT], tl.float32)
        result = tl.zeros([HEIGHT, VALUE_WIDTH], tl.float32)
        # Pages are looked up one iteration early, so that the compiler can fetch their keys during the products.
        at = start + tl.arange(0, KEYS)
        next_runs = tl.load(table + at // RUN, at < end, other=0)
        for first in range(start, end, KEYS):
            at, run = first + tl.arange(0, KEYS), next_runs
            next_runs = tl.load(table + (at + KEYS) // RUN, at + KEYS < end, other=0)
            page_at = ((run // (PAGE // RUN)).to(tl.int64) * PAGE_STRIDE)[:, None]
            row = (first_row + run % (PAGE // RUN) * RUN + at % RUN)[:, None]
            is_key = (at < end)[:, None]  # what lies beyond may be NaN
            key = tl.load(keys + page_at + row * SIZE + dims, is_key & (dims < SIZE), other=0.0)
            if RELOADS_QUERY:
                query = tl.load(queries + query_at, is_row[:, None] & (dims < SIZE), other=0.0, volatile=True)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            value_at, is_value = values + page_at + row * VALUE_SIZE + value_dims, is_key & (value_dims < VALUE_SIZE)
            if latent_queries is not None:
                value = tl.load(value_at, is_value, other=0.0)
                scores = tl.dot(latent_query, tl.trans(value), scores, input_precision="ieee")
            scores *= scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            is_seen = (at[None, :] <= last_seen[:, None]) & (position[:, None] - at[None, :] < window)
            scores = tl.where(is_seen & (at < end)[None, :], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            if latent_queries is None:
                value = tl.load(value_at, is_value, other=0.0)
            result = tl.dot(weights.to(value.dtype), value, result * rescale[:, None], input_precision="ieee")
            row_max, total = new_max, total * rescale + tl.sum(weights, 1)

        total = tl.maximum(total, 1e-30)
        row_at = (item * tl.num_programs(1) + kv_head) * HEIGHT + rows
        tl.store(partials + row_at[:, None] * VALUE_SIZE + value_dims, result / total[:, None], is_result)
        tl.store(log_sums + row_at, row_max + tl.log(total), is_row)


@triton.jit
def merge(
    partials: tl.tensor,
    log_sums: tl.tensor,
    token_items: tl.tensor,
    sinks: tl.tensor,  # [head]: a score that takes weight and has no value; or None
    gates: tl.tensor,  # [token, head, GATE_SIZE], with the stride given: their sigmoids multiply the results; or None
    out: tl.tensor,  # [token, head, SIZE]
    gate_stride: tl.tensor,
    GATE_SIZE: tl.constexpr,  # SIZE, or 1 if a head has one gate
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
        gate_at = token * gate_stride + head * GATE_SIZE + dims * (GATE_SIZE // SIZE)
        result *= tl.sigmoid(tl.load(gates + gate_at, dims < SIZE).to(tl.float32))
    tl.store(out + (token * heads + head) * SIZE + dims, result.to(out.dtype.element_ty), dims < SIZE)
