"""Attention over the groups of tokens that the indexer chose. A block is BLOCK of those tokens, wherever they lie."""

from warmchat.runners.cpu.kernels.attention import (
    RESULTS,
    gather_keys,
    keep_result,
    record_size,
    score_keys,
    softmax,
    sum_values,
)
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import (
    END_BLOCK,
    FIRST_BLOCK,
    FIRST_POSITION,
    FIRST_TOKEN,
    TOKEN_COUNT,
    Batch,
    Model,
    Scratch,
)
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, PAGE, PANEL


@kernel
def attend_to_groups(op: Operation, model: Model, batch: Batch, scratch: Scratch, task: int, thread: int) -> None:
    """Run one item for one KV head."""
    item, kv_head = batch.items[task // op["key_heads"]], task % op["key_heads"]
    heads, group, record = op["heads"] // op["key_heads"], op["group"], record_size(op)
    pool, private, gathered = model.pool[0, op["kv_start"] :], scratch.private[thread], scratch.gathered_keys[thread]
    keys = kv_head * op["head_stride"]
    for token in range(item[TOKEN_COUNT]):
        length, pieces = item[FIRST_POSITION] + token + 1, scratch.chosen_groups[item[FIRST_TOKEN] + token]
        seen = min(length // group, op["chosen"]) * group + length % group
        queries = (kv_head * len(batch.slots) + item[FIRST_TOKEN] + token) * heads
        for block in range(item[FIRST_BLOCK], item[END_BLOCK]):
            count, piece = min(max(seen - block * BLOCK, 0), BLOCK), block * BLOCK // group
            pages = (count + PAGE - 1) // PAGE
            gather_keys(op, scratch, pool, keys, pieces, piece, group, pages, gathered)
            for first in range(0, heads, ATTENTION_ROWS):
                height = min(ATTENTION_ROWS, heads - first)
                score_keys(
                    op, scratch, queries + first, height, gathered, 0, scratch.gathered_pages, 0, pages, 0, private
                )
                for i in range(height):
                    softmax(private, i * BLOCK, pages * PAGE, 0, count, RESULTS + (i + 1) * record)
                values, value_pieces = keys + op["values_start"], (count + group - 1) // group
                sum_values(op, height, pool, values, pieces, piece, value_pieces, group, PAGE * PANEL, private)
                for i in range(height):
                    keep_result(op, scratch, item, token, kv_head * heads + first + i, block, private, i)
