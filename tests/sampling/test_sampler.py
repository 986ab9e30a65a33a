import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose, logit_floor


def random_logits(seed, size=300):
    logits = (np.random.default_rng(seed).standard_normal(size) * 3).astype(np.float32)
    logits.flags.writeable = False  # sampling must work on a copy
    return logits


def probabilities(logits, sampling):
    scores = TemperatureLogitsWarper(sampling.temperature)(None, torch.tensor(logits, dtype=torch.float64)[None])
    warpers = [TopKLogitsWarper(sampling.top_k or len(logits)), TopPLogitsWarper(sampling.top_p)]
    for warper in [*warpers, MinPLogitsWarper(sampling.min_p)]:
        scores = warper(None, scores)
    return scores.softmax(-1)[0].numpy()


@given(
    st.integers(0, 1000),
    st.sampled_from([0.3, 1.0, 2.5]),
    st.sampled_from([0, 1, 7, 5000]),
    st.sampled_from([0.01, 0.5, 0.93, 1.0]),
    st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_tokens_left_are_those_that_transformers_leaves(seed, temperature, top_k, top_p, min_p):
    logits, sampling = random_logits(seed), SamplingParams(temperature, top_k, top_p, min_p)
    kept = logits >= np.float64(logit_floor(logits, float(logits.max()), sampling))
    assert (kept == (probabilities(logits, sampling) > 0)).all()


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 2.0, "top_k": 40, "top_p": 0.9}])
def test_samples_follow_the_distribution(vary, options):
    logits, draws = random_logits(1), 20_000
    keys = [(draw, 0) if vary == "seed" else (5, draw) for draw in range(draws)]
    tokens = [choose(logits, SamplingParams(seed=seed, **options), position).token for seed, position in keys]
    counts, expected = np.bincount(tokens, minlength=300), probabilities(logits, SamplingParams(**options)) * draws
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts = np.append(counts[common], counts[~common].sum())
    expected = np.append(expected[common], expected[~common].sum() + 1e-9)
    assert ((counts - expected) ** 2 / expected).sum() < len(counts) + 4 * (2 * len(counts)) ** 0.5


def test_very_unlikely_tokens_keep_their_share():
    logits = np.full(5000, -12, np.float32)
    logits[0] = 0
    rare = sum(choose(logits, SamplingParams(1.0, seed=seed), 0).token != 0 for seed in range(10_000))
    assert rare == pytest.approx(10_000 * (1 - probabilities(logits, SamplingParams(1.0))[0]), rel=0.2)


def test_scores_are_the_models_own_whatever_the_options():
    logits = random_logits(2)
    narrow, plain = (
        choose(logits, SamplingParams(0.3, top_k=1, logprobs=5), 0),
        choose(logits, SamplingParams(1, logprobs=5), 0),
    )
    expected = torch.tensor(logits).log_softmax(-1)
    assert narrow.alternatives == plain.alternatives
    assert [token for token, _ in plain.alternatives] == expected.topk(5).indices.tolist()
    assert (narrow.logprob, plain.logprob) == pytest.approx(
        (expected.max().item(), expected[plain.token].item()), abs=1e-5
    )


@pytest.mark.parametrize("temperature", [5e-324, 1e-38, 1e-6])
def test_a_vanishing_temperature_is_greedy(temperature):
    logits = random_logits(3)
    assert choose(logits, SamplingParams(temperature, top_p=0.9, min_p=0.1, seed=-(2**63)), 0).token == logits.argmax()


def test_logits_that_are_not_finite_are_an_error_and_never_a_token():
    with pytest.raises(FloatingPointError):
        choose(np.array([1, np.nan, 2], np.float32), SamplingParams(), 0)
