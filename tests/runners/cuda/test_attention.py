"""The attention kernels against float64, and the plans that they run on."""

import random

import pytest
import torch

from tests.support.device import DEVICE, DTYPES, require_triton

require_triton()

from tests.support.kernels import close, fill_pages, kernel_step, kv_layout, normal, planned, poisoned_pool
from warmchat.runners.cuda.layout import Planner
from warmchat.runners.cuda.ops.attention import latent_group
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.interface import Segment

# Each sequence's cached tokens and new ones.
BATCHES = {
    "decode": [(0, 1), (31, 1), (32, 1), (63, 1), (400, 1)],
    "drafts": [(254, 4), (30, 3), (7, 1)],
    "extend": [(290, 37), (64, 1)],
    "prompts": [(0, 200), (33, 63), (5, 1)],
}
# Query heads, KV heads, head size, and how they attend.
LAYERS = {
    "grouped": (8, 2, 32, {}),
    "odd sizes": (3, 1, 24, {"scale": 0.3}),
    "window and cap": (2, 2, 16, {"window": 40, "softcap": 2.0}),
    "sinks and a short window": (4, 1, 16, {"window": 3, "sinks": True}),
}


def exact_attention(query, keys, values, params, spans=()):
    query, keys, values = (states.double().cpu() for states in (query, keys, values))
    keys, values = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query, keys) * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    is_seen, first = distance >= 0, len(keys) - len(query)
    for span in spans:
        is_seen[span.start - first : span.stop - first, span.start : span.stop] = True
    weights = scores.exp() * (is_seen & (distance < (params.window or len(keys))))
    sinks = 0 if params.sinks is None else params.sinks.double().cpu().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), values)


def attend(layout, pool, free_pages, lengths, heads, params, dtype, as_graph=True):
    """What the kernels give for random states, with the rows of any padding, and the exact result."""
    torch.manual_seed(0)
    _, kv_heads, _, size = pool.layers[1][0].shape
    batch, states, counts = [], [], [count for _, count in lengths]
    for cached, count in lengths:
        pages = [free_pages.pop() for _ in range(-(-(cached + count) // PAGE))]
        kv = normal(2, cached + count, kv_heads, size, dtype=dtype)
        fill_pages(pool.layers[1], pages, kv[:, :cached])
        batch.append(Segment([0] * count, cached, pages))
        states.append((normal(count, heads, size, dtype=dtype), *kv))
    step = kernel_step(layout, pool, batch, as_graph=as_graph)
    new = [torch.cat([own[index][-count:] for own, count in zip(states, counts, strict=True)]) for index in range(3)]
    padded = [torch.cat([part, part.new_ones(step.bucket.tokens - len(part), *part.shape[1:])]) for part in new]
    return step.attention(*padded, params), torch.cat([exact_attention(*own, params) for own in states])


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [(shape, "float32") for shape in BATCHES] + [("drafts", dtype) for dtype in DTYPES[1:]]
)
def test_attention_on_scattered_pages_matches_float64_and_padding_touches_none(shape, layer, dtype):
    heads, kv_heads, size, given = LAYERS[layer]
    sinks = normal(heads, dtype=dtype) if "sinks" in given else None
    params = AttentionParams(**{"scale": size**-0.5, **given, "sinks": sinks})
    layout = kv_layout(heads, kv_heads, size, dtype)
    pool, free = poisoned_pool(layout, 40), random.Random(0).sample(range(40), 40)
    out, expected = attend(layout, pool, free, BATCHES[shape], heads, params, dtype, as_graph=shape != "prompts")
    close(out[: len(expected)], expected, dtype)
    assert not out[len(expected) :].any()
    assert (~pool.memory.isnan()).sum() == sum(map(sum, BATCHES[shape])) * 2 * kv_heads * size


@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("shape", ["decode", "extend", "prompts"])
def test_the_tiles_of_real_models_err_no_more_than_rounding_does(shape, size):
    dtype, params = DTYPES[-1], AttentionParams(size**-0.5)
    layout = kv_layout(4, 1, size, dtype)
    pool = poisoned_pool(layout, 40)
    out, expected = attend(layout, pool, list(range(40)), BATCHES[shape], 4, params, dtype, shape != "prompts")
    errors = (out[: len(expected)].double().cpu() - expected).norm(dim=2) / expected.norm(dim=2)
    assert errors.max() < torch.finfo(out.dtype).eps


@pytest.mark.parametrize(("sees_spans", "window"), [(True, None), (True, 20), (False, None)])
def test_an_image_that_crosses_tiles_and_splits_sees_itself_only_in_layers_that_allow_it(sees_spans, window):
    layout, spans, params = (
        kv_layout(8, 1, 16, "float32"),
        [range(103, 135), range(135, 138)],
        AttentionParams(0.3, window),
    )
    pool, kv, query = (
        poisoned_pool(layout, 5),
        normal(2, 140, 1, 16, dtype="float32"),
        normal(48, 8, 16, dtype="float32"),
    )
    fill_pages(pool.layers[1], [4, 2, 0, 1, 3], kv)
    step = kernel_step(layout, pool, [Segment([0] * 40, 100, [4, 2, 0, 1, 3], spans=spans)], least_sms=8)
    assert step.fields.token_items[3 * 3 + 1] == 2  # the image's first token reads two ranges of keys
    out = step.attend(1, query, params, sees_spans=sees_spans)
    close(out[:40], exact_attention(query[:40], *kv, params, spans if sees_spans else ()), "float32")


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_latent_attention_of_a_real_shape_reads_one_copy_of_each_latent(dtype):
    layout, pages, params = KVLayout(), random.Random(0).sample(range(10), 10), AttentionParams(0.05)
    kv, query = normal(300, 1, 576, dtype=dtype), normal(2, 20, 576, dtype=dtype)
    layout.add(latent_group(20), kv[0, :, 512:], kv[0, :, :512])
    pool = poisoned_pool(layout, 10)
    fill_pages(pool.layers[0], pages, (kv[..., 512:], kv[..., :512]))
    step = kernel_step(layout, pool, [Segment([0, 0], 298, pages)], as_graph=False)
    out = step.attend(0, query[..., 512:], params, latent_query=query[..., :512].transpose(0, 1).contiguous())
    close(out, exact_attention(query, kv, kv[..., :512], params), dtype)
    assert pool.page_bytes == PAGE * kv[0].nbytes


def test_a_page_beyond_two_to_the_31_elements_is_written_and_read():
    layout = kv_layout(2, 1, 128, "float16")
    first = 2**31 // Pool(layout, 1).memory.numel()
    try:
        pool = Pool(layout, first + 2)  # on the CPU, memory that is never touched costs nothing
    except RuntimeError:
        pytest.skip(f"{DEVICE} cannot allocate 4 GB")
    out, expected = attend(layout, pool, [first, first + 1], [(40, 3)], 2, AttentionParams(0.1), "float16")
    close(out[:3], expected, "float16")


def test_one_long_history_is_split_across_the_device():
    bucket, array = planned(Planner(4, 8, 132, 128), [Segment([0], 7999, range(250))])
    assert (bucket.fields(array).items.reshape(-1, 6)[:, 1] > 0).sum() * 8 >= 132


@pytest.mark.parametrize("seed", range(30))
def test_any_batch_fits_the_bucket_that_is_chosen_for_it(seed):
    rng = random.Random(seed)
    planner = Planner(*map(rng.choice, ([1, 3, 4, 7, 32], [1, 8], [2, 108, 132], [16, 64, 128])))
    longest, batch = rng.choice([1, 4, 16, 300]), []
    for _ in range(rng.choice([1, 2, 9, 64])):
        start, count = rng.choice([0, 100, rng.randrange(100_000)]), rng.randint(1, longest)
        batch.append(Segment([0] * count, start, range(-(-(start + count) // PAGE)), count))
    bucket, array = planned(planner, batch)
    fields = bucket.fields(array)
    rows, items = fields.token_items.reshape(-1, 3), fields.items.reshape(-1, 6)
    for row, (first, splits, place) in enumerate(rows[: sum(len(segment.tokens) for segment in batch)]):
        own = items[first : first + splits]
        assert splits <= bucket.splits and own[0, 4] == 0 and own[-1, 5] > fields.rope_positions[row]
        assert (own[1:, 4] == own[:-1, 5]).all() and (own[:, 0] + place == row).all()
