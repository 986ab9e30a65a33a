"""An indexer's kernels on histories that are too long for a whole model under the interpreter, against float64."""

import random

import pytest
import torch

from tests.support.device import DEVICE, DTYPES, require_triton

require_triton()

from tests.support.cuda_runners import save_small_model
from tests.support.kernels import PLACE, close, fill_pages, kernel_step, kv_layout, normal, poisoned_pool
from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.runners.cuda import indexer_check
from warmchat.runners.cuda.indexer_check import check_indexer
from warmchat.runners.cuda.layout import Sparsity
from warmchat.runners.cuda.ops import indexer
from warmchat.runners.cuda.support import layers_obstacle
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, Pool
from warmchat.runners.interface import Segment

SPEC = IndexerSpec(heads=2, size=48, group=4, chosen=70)
# Cached tokens and new ones: more groups than a block, the budget's edge, and less than a group.
LENGTHS = [(4402, 2), (282, 3), (1, 1)]


def indexed_layout(dtype):
    layout = kv_layout(4, 2, 16, dtype)
    layout.add_indexer(normal(SPEC.size, dtype=dtype), SPEC.group)
    return layout


def exact_positions(query, group_keys, length):
    """Of equal scores, the earlier wins."""
    whole = length // SPEC.group
    scores = (query.double() @ group_keys[:whole].double().T).relu().sum(0)
    best = scores.sort(descending=True, stable=True).indices[: SPEC.chosen].tolist()
    return [at for at in range(length) if at // SPEC.group in (*best, whole)]


@pytest.mark.parametrize(
    ("scores", "graph_positions", "dtype"), [("distinct", 5000, DTYPES[-1]), ("tied", 1000, "float32")]
)
def test_a_token_attends_to_its_best_groups_and_its_unfinished_one(monkeypatch, scores, graph_positions, dtype):
    monkeypatch.setattr(indexer, "SCORED_TOKENS", 4)
    torch.manual_seed(0)
    layout, free = indexed_layout(dtype), random.Random(0).sample(range(150), 150)
    pool, batch, tokens = poisoned_pool(layout, 150), [], []
    rounded = torch.Tensor.sign if scores == "tied" else torch.Tensor.clone
    for cached, count in LENGTHS:
        pages = [free.pop() for _ in range(-(-(cached + count) // PAGE))]
        kv = normal(2, cached + count, 2, 16, dtype=dtype)
        group_keys = rounded(normal(len(pages), 1, PAGE // SPEC.group, SPEC.size, dtype=dtype))
        fill_pages(pool.layers[0], pages, kv)
        pool.index_keys[0][pages] = group_keys
        batch.append(Segment([0] * count, cached, pages))
        tokens += [(kv, group_keys.flatten(0, 2), at + 1) for at in range(cached, cached + count)]
    step = kernel_step(layout, pool, batch, sparsity=Sparsity(SPEC.most_keys, graph_positions), least_sms=8)
    index_queries = rounded(normal(step.bucket.tokens, SPEC.heads, SPEC.size, dtype=dtype))
    queries = normal(step.bucket.tokens, 4, 16, dtype=dtype)

    out = step.attend(0, queries, AttentionParams(0.5), chosen=indexer.choose_keys(step, 0, SPEC, index_queries))
    for index, (kv, group_keys, length) in enumerate(tokens):
        keys, values = kv[:, exact_positions(index_queries[index], group_keys, length)].double().repeat_interleave(2, 2)
        weights = (torch.einsum("hd,khd->hk", queries[index].double(), keys) * 0.5).softmax(1)
        close(out[index], torch.einsum("hk,khd->hd", weights, values), dtype)
    assert step.bucket.tokens == (8 if graph_positions > 4404 else 6) and not out[len(tokens) :].any()


def test_the_start_up_check_passes_these_kernels_and_refuses_a_wrong_choice(monkeypatch):
    check_indexer(SPEC, PLACE, torch.float16)
    monkeypatch.setattr(indexer_check, "choose_keys", lambda *given: indexer.choose_keys(*given[:3], -given[3]))
    with pytest.raises(Unsuitable, match="chose other keys"):
        check_indexer(SPEC, PLACE, torch.float16)


def test_a_partial_page_is_copied_out_without_the_key_of_a_group_that_it_does_not_fill():
    pool = Pool(indexed_layout("float32"), 2)
    pool.memory.fill_(1)
    pool.load(1, pool.export(0, 11))
    assert torch.equal(pool.index_keys[0][1, 0].sum(1), torch.tensor([48.0] * 2 + [0] * 6, device=DEVICE))


def test_groups_that_would_cross_a_page_are_named_as_an_obstacle(tmp_path):
    save_small_model(tmp_path, "qwen4_text", indexer_compress_ratio=5, indexer_budget=10)
    assert "groups of 5 tokens" in layers_obstacle(Checkpoint("tiny", tmp_path), ())
