"""Cuts a batch's attention into items, which the kernels' threads take as tasks."""

from typing import NamedTuple

from warmchat.runners.batch import FlatBatch
from warmchat.runners.cpu.kernels.target import BLOCK

ITEM_TOKENS = 20  # the most tokens in one item
SPARE_PARTIALS = 512  # partial results beyond one for each token


class AttentionPlan(NamedTuple):
    items: list[tuple[int, ...]]  # see `kernels/layout.py` for the columns
    partial_starts: list[int]


def plan_attention(batch: FlatBatch, most_keys: int) -> AttentionPlan:
    """A short segment is split by KV block, so that decoding uses every thread. A long one is split by token.

    No query sees more than `most_keys`.
    """
    items: list[tuple[int, ...]] = []
    partial_starts, spare = [0], SPARE_PARTIALS
    for segment, token, table in zip(batch.segments, batch.token_starts, batch.table_starts, strict=True):
        count, partial, blocks = len(segment.tokens), partial_starts[-1], -(-min(segment.end, most_keys) // BLOCK)
        if count <= ITEM_TOKENS and count * blocks <= spare:
            spare -= count * blocks
            for block in range(blocks):
                items.append((token, count, segment.start, block, block + 1, partial + block, blocks, table))
            partial_starts += range(partial + blocks, partial + count * blocks + 1, blocks)
            continue
        for first in range(0, count, ITEM_TOKENS):
            position, height = segment.start + first, min(ITEM_TOKENS, count - first)
            end_block = -(-min(position + height + batch.leads.get(token + first + height - 1, 0), most_keys) // BLOCK)
            items.append((token + first, height, position, 0, end_block, partial + first, 1, table))
        partial_starts += range(partial + 1, partial + count + 1)
    return AttentionPlan(items, partial_starts)
