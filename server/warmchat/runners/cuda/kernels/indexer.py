"""An indexer (see `IndexerSpec`): it writes each group's key, scores the groups for each token, and chooses the best.

A group is GROUP tokens of one page. Its place in the pool is `page * (PAGE // GROUP)` plus its place in the page.
The last two kernels find a token's position and page table in its attention item, which holds that token alone.
"""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.attention import ITEM_FIELDS, TOKEN_FIELDS
from warmchat.runners.cuda.kernels.launch import wait_for_inputs
from warmchat.runners.cuda.kernels.rowwise import rotated_head

LARGEST_SCORE = tl.constexpr(1e30)
DIGIT_BITS, DIGITS = tl.constexpr(4), tl.constexpr(16)


@triton.jit
def write_group_keys(
    groups: tl.tensor,  # [token, SIZE + ROTATED]: for the group that it ends, the mean key and the first rotation
    gains: tl.tensor,
    keys: tl.tensor,  # [page, PAGE // GROUP, SIZE], with PAGE_STRIDE between pages
    slots: tl.tensor,
    epsilon: tl.tensor,
    ROTATED: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, across = tl.program_id(0), tl.arange(0, WIDTH)
    slot, row = tl.load(slots + token), groups + token * (SIZE + ROTATED)
    if (slot >= 0) & (slot % GROUP == GROUP - 1):
        key, mean_square = rotated_head(row, gains, row + SIZE, ROTATED, False, SIZE, WIDTH)
        key *= tl.rsqrt(mean_square + epsilon)
        place = (slot // PAGE).to(tl.int64) * PAGE_STRIDE + slot % PAGE // GROUP * SIZE
        tl.store(keys + place + across, key.to(keys.dtype.element_ty), across < SIZE)


@triton.jit
def _sequence(
    token: tl.tensor, token_items: tl.tensor, items: tl.tensor, tables: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The length of the token's sequence up to itself, which is 0 for padding, and the sequence's page table."""
    fields = items + tl.load(token_items + token * TOKEN_FIELDS) * ITEM_FIELDS
    is_real = tl.load(token_items + token * TOKEN_FIELDS + 1) > 0
    return tl.where(is_real, tl.load(fields + 2) + 1, 0), tables + tl.load(fields + 3)


@triton.jit(do_not_specialize=["first_token", "stride"])
def score_groups(
    queries: tl.tensor,  # [token, HEADS, SIZE]
    keys: tl.tensor,
    token_items: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    scores: tl.tensor,  # [token - first_token, group], with the stride given
    first_token: tl.tensor,
    stride: tl.tensor,
    GROUP: tl.constexpr,
    CHOSEN: tl.constexpr,
    HEADS: tl.constexpr,
    HEIGHT: tl.constexpr,  # HEADS, rounded up to a tile
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """A token's programs take turns over its whole groups. One with no more than CHOSEN of them needs no scores."""
    wait_for_inputs(EARLY_LAUNCH)
    token = first_token + tl.program_id(0)
    length, table = _sequence(token, token_items, items, tables)
    count = length // GROUP
    if count > CHOSEN:
        heads, dims = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
        query = tl.load(queries + (token * HEADS + heads) * SIZE + dims, (heads < HEADS) & (dims < SIZE), other=0.0)
        for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            at = first + tl.arange(0, KEYS)
            page = tl.load(table + at // (PAGE // GROUP), at < count, other=0).to(tl.int64)
            place = (page * PAGE_STRIDE + at % (PAGE // GROUP) * SIZE)[:, None] + dims
            key = tl.load(keys + place, (at < count)[:, None] & (dims < SIZE), other=0.0)
            score = tl.sum(tl.maximum(tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0), 0)
            # `choose_groups` compares scores by their bits, so none may be NaN or -0.
            score = tl.where(score < LARGEST_SCORE, tl.abs(score), 0.0)
            tl.store(scores + tl.program_id(0) * stride + at, score, at < count)


@triton.jit
def _lowest_chosen(
    bits: tl.tensor, count: tl.tensor, CHOSEN: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The CHOSEN-th largest of `count` integers that are not negative, and how many are larger.

    It is found digit by digit, from the highest, by counting the integers that reach each candidate.
    """
    digits, lowest, larger = tl.arange(0, DIGITS), 0, 0
    for digit in range(32 // DIGIT_BITS):
        candidates = lowest + (digits << tl.maximum(31 - DIGIT_BITS * (digit + 1), 0))
        reached = tl.zeros([DIGITS, BLOCK], tl.int32)
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            reached += (tl.load(bits + at, at < count, other=-1)[None, :] >= candidates[:, None]).to(tl.int32)
        counts = tl.sum(reached, 1)
        lowest = tl.max(tl.where(counts >= CHOSEN, candidates, 0), 0)
        larger = tl.max(tl.where(counts < CHOSEN, counts, 0), 0)
    return lowest, larger


@triton.jit(do_not_specialize=["first_token", "stride"])
def choose_groups(
    scores: tl.tensor,  # read as int32, which orders floats that are not negative
    token_items: tl.tensor,
    items: tl.tensor,
    tables: tl.tensor,
    chosen: tl.tensor,  # [token, CHOSEN + 1]: its best groups in order of position, and then its unfinished one
    first_token: tl.tensor,
    stride: tl.tensor,
    GROUP: tl.constexpr,
    CHOSEN: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Of groups with equal scores, the earlier ones are chosen."""
    wait_for_inputs(EARLY_LAUNCH)
    token = first_token + tl.program_id(0)
    length, table = _sequence(token, token_items, items, tables)
    count, bits = length // GROUP, scores + tl.program_id(0) * stride
    lowest, larger = 0, 0
    if count > CHOSEN:
        lowest, larger = _lowest_chosen(bits, count, CHOSEN, BLOCK)
    taken, ties_left = 0, CHOSEN - larger
    for first in range(0, tl.cdiv(length, GROUP), BLOCK):
        at = first + tl.arange(0, BLOCK)
        own = tl.load(bits + at, (at < count) & (count > CHOSEN), other=0)
        ties = ((own == lowest) & (at < count)).to(tl.int32)
        is_unfinished = (at >= count) & (at * GROUP < length)
        is_chosen = (own > lowest) | (ties > 0) & (tl.cumsum(ties, 0) <= ties_left) | is_unfinished
        place = tl.load(table + at // (PAGE // GROUP), is_chosen, other=0) * (PAGE // GROUP) + at % (PAGE // GROUP)
        tl.store(chosen + token * (CHOSEN + 1) + taken + tl.cumsum(is_chosen.to(tl.int32), 0) - 1, place, is_chosen)
        taken += tl.sum(is_chosen.to(tl.int32), 0)
        ties_left -= tl.sum(ties, 0)
