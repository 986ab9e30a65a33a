"""Sampling on the device, with the host's sampler as the oracle."""

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, DTYPES, require_triton

require_triton()

from tests.support.kernels import normal
from warmchat.runners.cuda.logit_edits import apply_edits
from warmchat.runners.cuda.sampler import DeviceSamples
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.penalties import Penalties
from warmchat.sampling.sampler import NoChoice, SampleRequest

VOCABULARY = 128_256 if DEVICE == "cuda" else 1501
FILTERS = [
    {},
    {"top_k": 7},
    {"top_p": 0.6},
    {"min_p": 0.05},
    {"top_k": 50, "top_p": 0.9, "min_p": 0.01},
    {"top_p": 1e-9},
]


def random_edits(seed):
    rng = np.random.default_rng(seed)
    prompt, reply = rng.integers(40, size=(2, 25)).tolist()
    penalties = Penalties(prompt, *(rng.choice(values) for values in ([1, 1.3], [0, 0.5], [0, -0.2])))
    biased = rng.permutation(60)[: rng.choice([0, 9])].astype(np.int32)
    biases = rng.choice([-np.inf, -1.5, 4], len(biased)).astype(np.float32)
    allowed = rng.integers(256, size=VOCABULARY // 8 + 4, dtype=np.uint8) if seed % 2 else None
    return penalties.edits(reply, biased, biases, allowed)


def check_against_host(logits, draws):
    picks = DeviceSamples(logits, draws).collect()
    for pick, row, draw in zip(picks, logits.float().cpu().numpy(), draws, strict=True):
        choice, expected = pick(), draw.choose(row)
        assert choice.token == expected.token and choice.logprob == pytest.approx(expected.logprob, abs=1e-4)
        scores = [score for _, score in expected.alternatives]
        assert [score for _, score in choice.alternatives] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_device_chooses_the_very_tokens_that_the_host_does(dtype):
    torch.manual_seed(0)
    draws = [
        SampleRequest(SamplingParams(heat, seed=seed, logprobs=3, **kind), seed % 5)
        for kind in FILTERS
        for heat, seed in ((0.7, -3), (2.0, 2**62))
    ]
    edge_cases = SamplingParams(), SamplingParams(1e-40, top_p=0.5, logprobs=0), SamplingParams(1.0, top_k=2**62)
    draws += [SampleRequest(sampling, 9) for sampling in edge_cases]
    logits = normal(len(draws), VOCABULARY, dtype=dtype) * 2 - 3
    logits[:, 5] = -torch.inf
    check_against_host(logits, draws)


def test_the_device_keys_its_noise_as_the_host_does():
    keys = np.random.default_rng(0).integers(2**62, size=VOCABULARY)
    logits = normal(8, VOCABULARY, dtype="float32")
    keyed, plain = (
        [SampleRequest(SamplingParams(2.0, seed=seed, logprobs=0, noise_keys=each), 3) for seed in range(8)]
        for each in (keys, None)
    )
    check_against_host(logits, keyed)
    assert DeviceSamples(logits, keyed).tokens.tolist() != DeviceSamples(logits, plain).tokens.tolist()


def test_penalties_biases_and_masks_change_the_logits_as_on_the_host():
    logits, edits = normal(16, VOCABULARY, dtype=DTYPES[-1]), {row: random_edits(row) for row in range(3, 15)}
    before = logits.float().cpu().numpy()
    expected = [edits[index].apply(row) if index in edits else row for index, row in enumerate(before)]
    np.testing.assert_allclose(apply_edits(logits, edits).cpu(), expected, rtol=1e-6)
    np.testing.assert_array_equal(logits.float().cpu(), before)


def test_tokens_are_drawn_from_the_edited_logits_and_scored_by_the_raw_ones():
    torch.manual_seed(0)
    logits = normal(len(FILTERS), VOCABULARY, dtype=DTYPES[-1])
    logits[:, :60] += 8
    draws = [
        SampleRequest(SamplingParams(0.8, seed=row, logprobs=2, **kind), 0, lambda row=row: random_edits(row))
        for row, kind in enumerate(FILTERS)
    ]
    check_against_host(logits, draws)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_that_cannot_be_sampled_fails_alone_and_yields_a_token_that_exists():
    def left_its_grammar():
        raise NoChoice("it has left its schema")

    def nothing_allowed():
        return Penalties([]).edits([], np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(7, np.uint8))

    logits, sampling = normal(5, 50, dtype="float32"), SamplingParams(1.0, top_p=0.5)
    logits[0, 7], logits[1] = torch.nan, torch.nan
    edits = [None, None, left_its_grammar, nothing_allowed, None]
    choices = DeviceSamples(logits, [SampleRequest(sampling, 0, each) for each in edits])
    *broken, sound = choices.collect()
    for pick, words in zip(broken, ["not finite", "not finite", "left its schema", "every token"], strict=True):
        with pytest.raises((FloatingPointError, NoChoice), match=words):
            pick()
    assert sound().token < 50 and choices.tokens.max() < 50
