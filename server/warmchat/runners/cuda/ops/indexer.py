"""An indexer's part of one step. It is named by its index in `Pool.index_keys`."""

import torch
from torch import Tensor

from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import indexer as kernels
from warmchat.runners.cuda.ops.attention import ChosenKeys, KernelAttention
from warmchat.runners.cuda.ops.sizes import tile_count, width
from warmchat.runners.cuda.tiles import attention_tile
from warmchat.runners.hf.pool import PAGE

SCORED_TOKENS = 512  # at a time, which bounds the memory for their scores
PROGRAMS_PER_SM = 4
BLOCK = 1024


def write_group_keys(step: KernelAttention, indexer: int, groups: Tensor, gains: Tensor, epsilon: float) -> None:
    """For each token that ends a group, `groups` has that group's mean key, and then its first token's rotation."""
    keys = step.pool.index_keys[indexer]
    size = keys.shape[3]
    kernels.write_group_keys[len(groups),](
        groups, gains, keys, step.fields.slots, epsilon, ROTATED=groups.shape[1] - size, GROUP=PAGE // keys.shape[2],
        SIZE=size, WIDTH=width(size), PAGE=PAGE, PAGE_STRIDE=keys.stride(0), num_warps=1,
        **gpu.describe(keys.device).launch_options,
    )  # fmt: skip


def choose_keys(step: KernelAttention, indexer: int, spec: IndexerSpec, queries: Tensor) -> ChosenKeys:
    """The scores have room for the bucket's longest sequence, but the work goes by each token's own length."""
    keys, device, tokens = step.pool.index_keys[indexer], gpu.describe(queries.device), len(queries)
    sequences = step.fields.token_items, step.fields.items, step.fields.tables
    groups = tile_count(step.bucket.positions, spec.group)
    scores = queries.new_empty((min(tokens, SCORED_TOKENS), groups), dtype=torch.float32)
    chosen = queries.new_empty((tokens, spec.chosen + 1), dtype=torch.int32)
    tile = attention_tile(device, width(spec.heads), width(spec.size), keys.element_size())
    shared = {"GROUP": spec.group, "CHOSEN": spec.chosen, "PAGE": PAGE, **device.launch_options}
    for first in range(0, tokens, SCORED_TOKENS):
        count = min(SCORED_TOKENS, tokens - first)
        kernels.score_groups[count, tile_count(PROGRAMS_PER_SM * device.sm_count, count)](
            queries, keys, *sequences, scores, first, groups, HEADS=spec.heads, HEIGHT=width(spec.heads),
            SIZE=spec.size, WIDTH=width(spec.size), PAGE_STRIDE=keys.stride(0), KEYS=tile.keys, **shared,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        kernels.choose_groups[count,](
            scores.view(torch.int32), *sequences, chosen, first, groups, BLOCK=BLOCK, **shared, num_warps=8
        )
    return ChosenKeys(chosen, spec.group)
