"""Warm logits against transformers' cold forward pass, on each runner that a model can get."""

import random

import numpy as np
import pytest
import torch

from tests.support.engines import Driver
from tests.support.models import FAMILIES, REPRESENTATIVES, VOCABULARY, open_runner, open_unquantised, save_tiny_model
from warmchat.cache.types import CacheKey
from warmchat.runners.hf.stock import StockRunner
from warmchat.runners.interface import Segment

LONG_ROPE = "phi3 with LongRoPE"
PACKED = [*FAMILIES, "gpt_oss", "qwen3_moe", "granitemoe", "gpt2"]
STOCK = ["lfm2", "bloom"]
CASES = [(name, "fused") for name in FAMILIES] + [(name, "packed") for name in PACKED]
CASES += [(name, "stock") for name in [*STOCK, "mistral", LONG_ROPE]]
SCENARIO_CASES = [(name, kind) for name, kind in CASES if kind == "stock" or name in [*REPRESENTATIVES, "gpt2"]]


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


class Subject:
    def __init__(self, folder, architecture, kind, is_paged=False):
        self.model = save_tiny_model(folder, architecture)
        if kind == "stock" and architecture != "bloom" and not is_paged:
            self.runner = StockRunner(self.model, "cpu", "float32")
        else:
            self.runner = open_unquantised(folder) if kind == "fused" else open_runner(folder, "float32")
        assert self.runner.name == kind
        self.runner.step_tokens, self.runner.shared_step_tokens = 24, 8
        self.tolerance = 0.015 if kind == "fused" else 2e-4  # the fused runner's KV is float16

    def cold(self, tokens=None, **inputs):
        with torch.no_grad():
            return self.model(None if inputs else torch.tensor([tokens]), use_cache=False, **inputs).logits[0]

    def check(self, prompt, turn):
        assert turn.reason == "length"
        for index, choice in enumerate(turn.choices):
            expected = self.cold(prompt + turn.tokens[:index])[-1].log_softmax(-1)
            tokens, scores = zip(*choice.alternatives, strict=True)
            np.testing.assert_allclose(scores, expected[list(tokens)], atol=self.tolerance)

    def turn(self, driver, prompt, max_tokens=4, **options):
        turn = driver.run(prompt, max_tokens, logprobs=VOCABULARY, **options)
        self.check(prompt, turn)
        return turn


@pytest.fixture(scope="module", params=SCENARIO_CASES, ids="-".join)
def subject(request, tmp_path_factory):
    subject = Subject(tmp_path_factory.mktemp("model"), *request.param)
    yield subject
    subject.runner.close()


@pytest.mark.parametrize(("architecture", "kind"), CASES)
def test_a_follow_up_computes_only_its_suffix_and_matches_cold(tmp_path, architecture, kind):
    subject = Subject(tmp_path, architecture, kind)
    driver, prompt = Driver(subject.runner), random_tokens(45)
    first = subject.turn(driver, prompt)
    second = subject.turn(driver, prompt + first.tokens + random_tokens(30, seed=1))
    assert (first.cached, second.cached) == (0, 45 + 3)
    subject.runner.close()


def test_an_edit_far_behind_the_window_matches_cold(subject):
    driver, prompt = Driver(subject.runner), random_tokens(60)
    subject.turn(driver, prompt)
    edited = subject.turn(driver, [*prompt[:30], 2, *prompt[31:]])
    assert edited.cached == (0 if subject.model.config.model_type == "lfm2" else 30)


def test_regenerating_reuses_all_but_the_last_token(subject):
    driver, prompt = Driver(subject.runner), random_tokens(40)
    first, again = subject.turn(driver, prompt), subject.turn(driver, prompt)
    assert (again.cached, again.tokens) == (39, first.tokens)


def test_sessions_in_one_batch_do_not_affect_each_other(subject):
    driver, prompts = Driver(subject.runner), [random_tokens(count, count) for count in (1, 7, 33, 70)]
    turns = [driver.add(prompt, 3, str(len(prompt)), logprobs=VOCABULARY) for prompt in prompts]
    driver.finish()
    for prompt, turn in zip(prompts, turns, strict=True):
        subject.check(prompt, turn)


def test_a_batch_can_override_embeddings_and_rescore_without_writing(subject):
    runner, tokens = subject.runner, random_tokens(20)
    pages = Driver(runner).cache.acquire([*tokens, 5], CacheKey(b"", "s")).pages
    table = subject.model.get_input_embeddings()
    with torch.no_grad():
        embeddings = table(torch.tensor([tokens]))
        embeddings[0, 3] = table(torch.tensor(9))
    overrides = {3: embeddings[0, 3].numpy()}
    written = runner.submit([Segment(tokens, 0, pages, 20, prompt_length=20, embeddings=overrides)]).collect()
    np.testing.assert_allclose(written, subject.cold(inputs_embeds=embeddings), atol=subject.tolerance)

    rescored = runner.submit([Segment(tokens[19:], 19, pages, read_only=True)]).collect()
    np.testing.assert_allclose(rescored, written[19:], atol=2e-4)
    runner.submit([Segment([7], 19, pages, read_only=True)])
    following = runner.submit([Segment([5], 20, pages)]).collect()
    expected = subject.cold(inputs_embeds=torch.cat([embeddings, table(torch.tensor([[5]]))], 1))
    np.testing.assert_allclose(following, expected[-1:], atol=subject.tolerance)


def test_prefetching_and_a_round_trip_through_host_memory_match_cold(subject):
    driver, prompt = Driver(subject.runner, tokens=96), random_tokens(75)
    is_paged = subject.runner.name != "stock"
    if is_paged:
        driver.cache.add_tiers(16, None, 0, 96)
    subject.turn(driver, prompt[:50])
    subject.turn(driver, random_tokens(90, seed=5), session="other")
    for typed in ([*prompt[:60], 9, 9], prompt[:70], prompt):
        driver.prefetch(typed, whole=typed == prompt)
        driver.finish()
    assert subject.turn(driver, prompt).cached == 75
    subject.turn(driver, random_tokens(90, seed=6), session="other")
    assert subject.turn(driver, prompt).cached == (74 if is_paged else 0)


@pytest.mark.parametrize("kind", ["fused", "packed", "stock"])
def test_long_rope_is_rebuilt_at_each_crossing_and_only_for_that_session(tmp_path, kind):
    subject = Subject(tmp_path, LONG_ROPE, kind)
    driver, prompt, other = Driver(subject.runner), random_tokens(29), random_tokens(10, seed=2)
    subject.turn(driver, other, session="other")
    crossing = subject.turn(driver, prompt, max_tokens=8)
    assert subject.turn(driver, prompt + crossing.tokens + [9]).cached == 36
    assert subject.turn(driver, prompt[:20]).cached == (0 if kind == "stock" else 19)  # pages of both variants stay
    assert subject.turn(driver, other, session="other").cached == 9


@pytest.mark.parametrize(("architecture", "kind"), [("llama", "packed"), ("lfm2", "stock"), (LONG_ROPE, "stock")])
def test_a_forward_pass_that_raises_halfway_leaves_later_turns_equal_to_cold(tmp_path, architecture, kind):
    subject = Subject(tmp_path, architecture, kind)
    driver, prompt = Driver(subject.runner), random_tokens(40)
    prompt += subject.turn(driver, prompt).tokens + random_tokens(5, seed=3)
    hook = subject.runner._model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    assert driver.run(prompt, 4).reason == "error"
    hook.remove()
    subject.turn(driver, prompt)
    assert driver.cache.allocated == 0


@pytest.mark.parametrize(("architecture", "kind"), [("llama", "packed"), ("lfm2", "stock")])
def test_torch_running_out_of_memory_halfway_fails_no_turn(tmp_path, architecture, kind):
    subject, failures = Subject(tmp_path, architecture, kind), iter([False, False, True, False, False, False, True])

    def allocate(*_):
        if next(failures, False):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    subject.runner._model.model.layers[1].register_forward_pre_hook(allocate)
    subject.turn(Driver(subject.runner), random_tokens(60), max_tokens=6)
    assert next(failures, None) is None


@pytest.mark.parametrize("length", [49, 50])
def test_a_hybrid_goes_back_to_a_saved_state_near_the_prompts_end(tmp_path, length):
    subject = Subject(tmp_path, "lfm2", "stock")
    driver, prompt = Driver(subject.runner), random_tokens(length)
    subject.turn(driver, prompt)
    assert subject.turn(driver, prompt).cached == length - 1
    assert subject.turn(driver, prompt[:-3] + random_tokens(9, seed=4)).cached == length - 16


def test_the_fused_runner_ignores_a_window_that_llama_ignores(tmp_path):
    model, tokens = save_tiny_model(tmp_path, "llama", sliding_window=32), random_tokens(100)
    turn = Driver(open_unquantised(tmp_path)).run(tokens, 1, logprobs=0)
    expected = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(-1).max().item()
    assert turn.choices[0].logprob == pytest.approx(expected, abs=0.015)
