"""Checks an indexer's choice at start-up. The other checks' sequences are too short to exceed its budget."""

import torch

from warmchat.errors import Unsuitable
from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.runners.batch import flatten
from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.layout import Planner, Sparsity
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.ops.indexer import BLOCK, choose_keys
from warmchat.runners.cuda.ops.sizes import tile_count
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.interface import Segment


def check_indexer(spec: IndexerSpec, device: torch.device, dtype: torch.dtype) -> None:
    """Compare the kernels with a sort. Queries and keys are small integers, so rounding cannot turn a choice."""
    pages, generator = tile_count((spec.chosen + BLOCK) * spec.group, PAGE), torch.Generator().manual_seed(0)
    queries = torch.randint(-1, 2, (1, spec.heads, spec.size), generator=generator)
    keys = torch.randint(-1, 2, (pages, 1, PAGE // spec.group, spec.size), generator=generator)
    scores = (queries[0] @ keys.flatten(0, 2).T).relu().sum(0)
    expected = scores.sort(descending=True, stable=True).indices[: spec.chosen].sort().values

    layout, example = KVLayout(), torch.zeros((1, spec.size), dtype=dtype, device=device)
    layout.add(1, example, example)
    layout.add_indexer(example[0], spec.group)
    pool, batch = Pool(layout, pages), [Segment([0], pages * PAGE - 1, range(pages))]
    pool.index_keys[0].copy_(keys)
    planner = Planner.for_layers(gpu.describe(device), layout, Sparsity(spec.most_keys, pages * PAGE))
    bucket = planner.exact(batch)
    array = torch.empty(bucket.length(pages), dtype=torch.int32)
    planner.fill(bucket, flatten(batch, PAGE), array.numpy())
    step = KernelAttention(pool, bucket, bucket.fields(array.to(device)))
    with gpu.selected(device):
        chosen = choose_keys(step, 0, spec, queries.to(example)).groups[0, : spec.chosen]
    if chosen.tolist() != expected.tolist():
        raise Unsuitable("its indexer chose other keys than a sort does")
