"""Attention over the groups of tokens that the indexer chose. A block is BLOCK of those tokens, wherever they lie."""

import numpy as np

from warmchat.runners.cpu.kernels.attention import attend_block
from warmchat.runners.cpu.kernels.gather import gather_block
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.kv_codes import KEY_SCALES, VALUE_SCALES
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
    PARTIAL,
    PARTIALS_PER_TOKEN,
    TOKEN_COUNT,
    Batch,
    Floats,
    Halves,
    Ints,
    KvBlock,
    Model,
    Scratch,
)
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import BLOCK, PAGE


@kernel
def _read_scales(head: Halves, pieces: Ints, group: int, count: int, private: Floats) -> None:
    for i in range(count):
        at = pieces[i // group] + i % group
        private[BLOCK_KEY_SCALES + i] = np.int32(head[at + KEY_SCALES] << 16).view(np.float32)
        private[BLOCK_VALUE_SCALES + i] = np.int32(head[at + VALUE_SCALES] << 16).view(np.float32)


@kernel
def attend_to_groups(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, thread: int) -> None:
    """Run one item for one KV head."""
    item, kv_head = batch.items[task // op["key_heads"]], task % op["key_heads"]
    heads, group = op["heads"] // op["key_heads"], op["group"]
    head = model.pool[0, op["kv_start"] + kv_head * op["head_stride"] :]
    kv = KvBlock(scratch.gathered[thread, 0], scratch.gathered[thread, 1], scratch.gathered_pages, 0)
    rows, private, partials = scratch.query_rows[thread, :heads], scratch.private[thread], scratch.partials
    for token in range(item[TOKEN_COUNT]):
        length, chosen = item[FIRST_POSITION] + token + 1, scratch.chosen_groups[item[FIRST_TOKEN] + token]
        seen = min(length // group, op["chosen"]) * group + length % group
        query = (kv_head * len(batch.slots) + item[FIRST_TOKEN] + token) * heads
        queries, query_scales = scratch.queries[query * op["key_size"] :], scratch.query_scales[query:]
        partial = (item[FIRST_PARTIAL] + token * item[PARTIALS_PER_TOKEN]) * op["heads"] + kv_head * heads
        for i in range(heads):
            rows[i, FIRST_SEEN], rows[i, OWN_PLACE], rows[i, OWN_SLOT] = 0, seen - 1, seen - 1
            rows[i, PARTIAL] = partial + i
        for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
            start, is_first = block * BLOCK, block == item[FIRST_BLOCK]
            pieces, pages = chosen[start // group :], (min(max(seen - start, 0), BLOCK) + PAGE - 1) // PAGE
            _read_scales(head, pieces, group, pages * PAGE, private)
            gather_block(op, head, pieces, group, pages, kv)
            attend_block(op, queries, query_scales, rows, kv, start, pages, kv, private, partials, is_first)
