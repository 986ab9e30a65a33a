"""Cuts a batch's attention into items, which the kernels' threads take as tasks."""

import math
from typing import NamedTuple

from warmchat.runners.batch import FlatBatch
from warmchat.runners.cpu.kernels.layout import ITEM_TOKENS
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK

SHORT_SEGMENT = 20  # tokens; at most ITEM_TOKENS
ITEM_QUERIES = 96  # enough to pay for reading a block, and few enough for the threads' shares to come out even
SPARE_PARTIALS = 512  # partial results beyond one for each token


class AttentionPlan(NamedTuple):
    items: list[tuple[int, ...]]  # see `kernels/layout.py` for the columns
    partial_starts: list[int]


def _item_tokens(group: int) -> int:
    """The tokens in a long segment's items. Their queries fill whole tiles, if that is possible."""
    most = max(1, min(ITEM_TOKENS, ITEM_QUERIES // group))
    return most - most % (ATTENTION_ROWS // math.gcd(ATTENTION_ROWS, group)) or most


def plan_attention(batch: FlatBatch, most_keys: int, group: int) -> AttentionPlan:
    """A short segment is split by KV block, so that decoding uses every thread. A long one is split by token.

    No query sees more than `most_keys`. `group` is the number of query heads for each KV head.
    """
    items: list[tuple[int, ...]] = []
    partial_starts, spare, tokens = [0], SPARE_PARTIALS, _item_tokens(group)
    for segment, token, table in zip(batch.segments, batch.token_starts, batch.table_starts, strict=True):
        count, partial, blocks = len(segment.tokens), partial_starts[-1], -(-min(segment.end, most_keys) // BLOCK)
        if count <= SHORT_SEGMENT and count * blocks <= spare:
            spare -= count * blocks
            for block in range(blocks):
                items.append((token, count, segment.start, block, block + 1, partial + block, blocks, table))
            partial_starts += range(partial + blocks, partial + count * blocks + 1, blocks)
            continue
        for first in range(0, count, tokens):
            position, height = segment.start + first, min(tokens, count - first)
            end_block = -(-min(position + height + batch.leads.get(token + first + height - 1, 0), most_keys) // BLOCK)
            items.append((token + first, height, position, 0, end_block, partial + first, 1, table))
        partial_starts += range(partial + 1, partial + count + 1)
    return AttentionPlan(items, partial_starts)
