"""The Triton kernels against float64."""

import random

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, DTYPES, ERROR, require_triton

require_triton()

from warmchat.runners.batch import flatten
from warmchat.runners.cuda import ops
from warmchat.runners.cuda.layout import Planner
from warmchat.runners.cuda.sampler import DeviceSamples
from warmchat.runners.hf.paged_attention import AttentionParams
from warmchat.runners.hf.pool import PAGE, KVLayout, Pool
from warmchat.runners.interface import Segment
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose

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


def normal(*shape, dtype):
    return torch.randn(*shape).to(DEVICE, getattr(torch, dtype))


def close(actual, expected, dtype):
    torch.testing.assert_close(actual.double().cpu(), expected.double().cpu(), atol=ERROR[dtype], rtol=ERROR[dtype])


def poisoned_pool(pages, kv_heads, size, dtype):
    """Of two layers, so that pages have a stride. A read of any slot that was not written gives NaN."""
    kv_layout, example = KVLayout(), normal(1, kv_heads, size, dtype=dtype)
    for index in range(2):
        kv_layout.layer(index, example, example, example)
    pool = Pool(kv_layout, pages)
    pool.memory.fill_(torch.nan)
    return pool


def kernel_step(pool, batch, group, sm_count=4):
    planner = Planner(group, pool.layers[0][0].shape[1], sm_count, 64)
    bucket = planner.bucket_for(batch) or planner.exact(batch)
    array = np.empty(bucket.length(sum(len(segment.pages) for segment in batch)), np.int32)
    planner.fill(bucket, flatten(batch, PAGE), array)
    return ops.KernelAttention(pool, bucket, bucket.fields(torch.from_numpy(array).to(DEVICE)), calls=1)


def exact_attention(query, keys, values, params):
    query, keys, values = (states.double().cpu() for states in (query, keys, values))
    keys, values = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query, keys) * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    distance = torch.arange(len(keys) - len(query), len(keys))[:, None] - torch.arange(len(keys))
    weights = scores.exp() * ((distance >= 0) & (distance < (params.window or len(keys))))
    sinks = 0 if params.sinks is None else params.sinks.double().cpu().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sinks), values)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [(shape, "float32") for shape in BATCHES] + [("drafts", dtype) for dtype in DTYPES[1:]]
)
def test_attention_on_scattered_pages_matches_float64_and_padding_touches_none(shape, layer, dtype):
    torch.manual_seed(0)
    heads, kv_heads, size, given = LAYERS[layer]
    sinks = normal(heads, dtype=dtype) if "sinks" in given else None
    params = AttentionParams(**{"scale": size**-0.5, **given, "sinks": sinks})
    pool, free = poisoned_pool(40, kv_heads, size, dtype), random.Random(0).sample(range(40), 40)
    batch, states = [], []
    for cached, count in BATCHES[shape]:
        pages = [free.pop() for _ in range(-(-(cached + count) // PAGE))]
        kv = normal(2, cached + count, kv_heads, size, dtype=dtype)
        for half, own in zip(pool.layers[1], kv, strict=True):
            half[[pages[at // PAGE] for at in range(cached)], :, [at % PAGE for at in range(cached)]] = own[:cached]
        batch.append(Segment([0] * count, cached, pages))
        states.append((normal(count, heads, size, dtype=dtype), *kv))
    step, counts = kernel_step(pool, batch, heads // kv_heads), [count for _, count in BATCHES[shape]]
    new = [torch.cat([own[index][-count:] for own, count in zip(states, counts, strict=True)]) for index in range(3)]
    padded = [torch.cat([part, part.new_ones(step.bucket.tokens - len(part), *part.shape[1:])]) for part in new]

    out = step.attention(*padded, params)
    close(out[: sum(counts)], torch.cat([exact_attention(*own, params) for own in states]), dtype)
    assert not out[sum(counts) :].any()
    assert (~pool.memory.isnan()).sum() == sum(map(sum, BATCHES[shape])) * 2 * kv_heads * size


def test_one_long_history_is_split_across_the_device():
    pool = poisoned_pool(1, 8, 16, "float32")
    step = kernel_step(pool, [Segment([0], 7999, range(250))], group=4, sm_count=132)
    assert (step.fields.items.view(-1, 6)[:, 1] > 0).sum() * 8 >= 132


@pytest.mark.parametrize("seed", range(30))
def test_any_batch_fits_the_bucket_that_is_chosen_for_it(seed):
    rng = random.Random(seed)
    planner = Planner(
        rng.choice([1, 3, 4, 7, 32]), rng.choice([1, 8]), rng.choice([2, 108, 132]), rng.choice([128, 512])
    )
    longest, batch = rng.choice([1, 4, 16, 300]), []
    for _ in range(rng.choice([1, 2, 9, 64])):
        start, count = rng.choice([0, 100, rng.randrange(100_000)]), rng.randint(1, longest)
        batch.append(Segment([0] * count, start, range(-(-(start + count) // PAGE)), count))
    bucket = planner.bucket_for(batch) or planner.exact(batch)
    array = np.empty(bucket.length(sum(len(segment.pages) for segment in batch)), np.int32)
    planner.fill(bucket, flatten(batch, PAGE), array)
    fields = bucket.fields(array)
    rows, items = fields.token_items.reshape(-1, 3), fields.items.reshape(-1, 6)
    for row, (first, splits, place) in enumerate(rows[: sum(len(segment.tokens) for segment in batch)]):
        own = items[first : first + splits]
        assert splits <= bucket.splits and own[0, 4] == 0 and own[-1, 5] > fields.rope_positions[row]
        assert (own[1:, 4] == own[:-1, 5]).all() and (own[:, 0] + place == row).all()


def rms_normed(values, epsilon=1e-6):
    return values * (values.square().mean(-1, True) + epsilon).rsqrt()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norms_update", "norms_sum"), [(False, True), (True, True), (True, False)])
def test_an_update_joins_the_residual_stream_as_in_float64(dtype, norms_update, norms_sum):
    residual, values = normal(2, 3, 200, dtype=dtype)
    update_gain, gain = (normal(200, dtype="float32") if is_on else None for is_on in (norms_update, norms_sum))
    total = residual.double() + 0.5 * (rms_normed(values.double()) * update_gain if norms_update else values.double())
    out = ops.add_and_norm(residual, ops.Update(values, update_gain, 0.5), gain, 1e-6)
    close(out, rms_normed(total) * gain if norms_sum else total, dtype)
    close(residual, total, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("name", "exact"), [("silu", torch.nn.SiLU()), ("gelu_tanh", torch.nn.GELU("tanh"))])
def test_gated_activations_match_float64(dtype, name, exact):
    wide = normal(2, 2 * 1100, dtype=dtype)
    close(ops.gate(wide, name), exact(wide[:, :1100].double()) * wide[:, 1100:].double(), dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("norm", "half"), [(None, 12), ("head", 12), ("projection", 9), (None, 0)])
def test_heads_are_normed_rotated_and_written_to_their_slots(dtype, norm, half):
    pool, qkv = poisoned_pool(3, 1, 24, dtype), normal(4, 4 * 24, dtype=dtype)
    gains, angles = normal(3, 24, dtype="float32"), normal(4, half, dtype="float32")
    expected = qkv.double().view(4, 4, 24).clone()
    if norm:
        queries = rms_normed(expected[:, :2] if norm == "head" else expected[:, :2].flatten(1)).view(4, 2, 24)
        expected[:, :3] = torch.cat([queries, rms_normed(expected[:, 2:3])], 1) * gains
    low, high = expected[:, :3, :half], expected[:, :3, half : 2 * half]
    rotated = torch.complex(low, high) * torch.exp(1j * angles.double())[:, None]
    expected[:, :3, : 2 * half] = torch.cat([rotated.real, rotated.imag], -1)
    step = kernel_step(pool, [Segment([0] * 3, 30, [2, 0])], group=2)

    rotations = torch.cat([angles.cos(), angles.sin()], 1) if half else None
    query = step.rope_and_write_kv(1, qkv, rotations, norm and ops.HeadNorm(norm, gains), 1e-6)
    close(query, expected[:, :2], dtype)
    for pages, head in zip(pool.layers[1], (2, 3), strict=True):
        close(pages[[2, 2, 0], 0, [30, 31, 0]], expected[:3, head], dtype)
    assert (~pool.memory.isnan()).sum() == 3 * 2 * 24


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_device_chooses_the_very_tokens_that_the_host_does(dtype):
    torch.manual_seed(0)
    kinds = [
        {},
        {"top_k": 7},
        {"top_p": 0.6},
        {"min_p": 0.05},
        {"top_k": 50, "top_p": 0.9, "min_p": 0.01},
        {"top_p": 1e-9},
    ]
    draws = [
        (SamplingParams(heat, seed=seed, logprobs=3, **kind), seed % 5)
        for kind in kinds
        for heat, seed in ((0.7, -3), (2.0, 2**62))
    ]
    draws += [
        (SamplingParams(), 0),
        (SamplingParams(1e-40, top_p=0.5, logprobs=0), 0),
        (SamplingParams(1.0, top_k=2**62), 9),
    ]
    logits = normal(len(draws), 1500, dtype=dtype) * 2 - 3
    logits[:, 5] = -torch.inf
    for pick, row, draw in zip(
        DeviceSamples(logits, draws).collect(), logits.float().cpu().numpy(), draws, strict=True
    ):
        choice, expected = pick(), choose(row, *draw)
        assert choice.token == expected.token and choice.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert [score for _, score in choice.alternatives] == pytest.approx(
            [score for _, score in expected.alternatives], abs=1e-4
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_is_not_finite_fails_alone_and_yields_a_token_that_exists():
    logits = normal(3, 50, dtype="float32")
    logits[0, 7], logits[1] = torch.nan, torch.nan
    choices = DeviceSamples(logits, [(SamplingParams(1.0, top_p=0.5), 0)] * 3)
    *broken, sound = choices.collect()
    for pick in broken:
        with pytest.raises(FloatingPointError):
            pick()
    assert sound().token < 50 and choices.tokens.max() < 50


def test_a_page_leaves_without_its_tail_and_comes_back_the_same():
    pool = poisoned_pool(3, 2, 16, "float16")
    pool.memory[1] = normal(pool.memory.shape[1], dtype="float16")
    pool.copy(1, 2)
    pool.load(0, pool.export(2, 5))
    for half in (half for layer in pool.layers for half in layer):
        assert torch.equal(half[0, :, :5], half[1, :, :5]) and not half[0, :, 5:].any()
