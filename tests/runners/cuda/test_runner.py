"""Tiny models through the fast parts, against transformers' own forward pass on the CPU."""

import copy
import random

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, require_triton

require_triton()

from tests.support.engines import Driver
from tests.support.models import FAMILIES, VOCABULARY, open_runner, save_tiny_model
from warmchat.engine.beams import BeamSearch
from warmchat.engine.speculative.lookup import Lookup
from warmchat.errors import Unsuitable
from warmchat.runners import probe
from warmchat.runners.cuda import graphs, layers, ops, part_checks, sampler
from warmchat.runners.cuda.runner import CudaRunner
from warmchat.runners.hf import loading
from warmchat.runners.interface import FAST_PARTS, Segment
from warmchat.sampling.params import SamplingParams

LONG_ROPE = "phi3 with LongRoPE"
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}  # the interpreter's time goes by heads times rows


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(4, VOCABULARY), k=count)


def fast_runner(folder, architecture, parts=FAST_PARTS):
    model = save_tiny_model(folder, architecture, **SMALL)
    runner = CudaRunner(copy.deepcopy(model).to(DEVICE), DEVICE, "float32")
    for part in parts:
        runner.switch(part, True)
    return model, runner


def check(model, prompt, turn):
    assert turn.reason == "length"
    with torch.no_grad():
        expected = model(torch.tensor([prompt + turn.tokens])).logits[0, len(prompt) - 1 :].log_softmax(-1)
    for row, choice in zip(expected, turn.choices, strict=False):
        tokens, scores = zip(*choice.alternatives, strict=True)
        np.testing.assert_allclose(scores, row[list(tokens)], atol=5e-4)


@pytest.mark.parametrize("architecture", [*(name for name in FAMILIES if name != LONG_ROPE), "gpt_oss", "gpt2"])
def test_a_batch_and_a_follow_up_match_the_cold_forward_pass(tmp_path, architecture):
    parts = [part for part in FAST_PARTS if architecture in FAMILIES or part != "layers"]
    model, runner = fast_runner(tmp_path, architecture, parts)
    driver, prompts = Driver(runner), [random_tokens(43), random_tokens(2, seed=1)]
    turns = [driver.add(prompt, 3, str(len(prompt)), logprobs=20) for prompt in prompts]
    driver.finish()
    prompts.append(prompts[0] + turns[0].tokens + [9, 8])
    turns.append(driver.run(prompts[-1], 2, "43", logprobs=20))
    assert turns[-1].cached == 45
    for prompt, turn in zip(prompts, turns, strict=True):
        check(model, prompt, turn)


@pytest.mark.parametrize("parts", [FAST_PARTS, ("attention", "graphs")], ids=["fused layers", "own layers"])
def test_both_long_rope_variants_share_a_batch(tmp_path, parts):
    model = save_tiny_model(tmp_path, LONG_ROPE, hidden_size=64, **SMALL)
    runner = CudaRunner(copy.deepcopy(model).to(DEVICE), DEVICE, "float32")
    for part in parts:
        runner.switch(part, True)
    driver, prompts = Driver(runner), [random_tokens(34), random_tokens(5, seed=1)]
    turns = [driver.add(prompt, 3, str(len(prompt)), logprobs=20) for prompt in prompts]
    driver.finish()
    for prompt, turn in zip(prompts, turns, strict=True):
        check(model, prompt, turn)


def test_the_check_of_the_fused_layers_sees_a_window_that_is_ignored(tmp_path, monkeypatch):
    runner = CudaRunner(save_tiny_model(tmp_path, "mistral", sliding_window=1000).to(DEVICE), DEVICE, "float32")
    params = layers.AttentionParams
    monkeypatch.setattr(layers, "AttentionParams", lambda scale, *_: params(scale))
    for part in ("attention", "layers"):
        runner.switch(part, True)
    with pytest.raises(Unsuitable, match="past a window"):
        runner.check_positions()


@pytest.mark.long
def test_running_ahead_and_speculating_give_the_reference_paths_tokens(tmp_path):
    _, runner = fast_runner(tmp_path, "llama", ())
    prompts, options = [[5, 6] * 14, [7]], {"temperature": 0.3, "seed": 4}
    expected = [Driver(runner).run(prompt, 10, **options).tokens for prompt in prompts]
    for part in FAST_PARTS:
        runner.switch(part, True)
    driver, ahead, submit = Driver(runner), [], runner.submit
    runner.submit = lambda batch, after=None: ahead.append(after is not None) or submit(batch, after)
    turns = [driver.add(prompt, 10, str(len(prompt)), **options) for prompt in prompts]
    turns[1].criterion.end_tokens = {expected[1][4]}  # it ends while its next step is under way
    driver.finish()
    assert [turn.tokens for turn in turns] == [expected[0], expected[1][: expected[1].index(expected[1][4]) + 1]]
    assert sum(ahead) >= 5 and driver.cache.allocated == 0
    quoting = [*prompts[0], *expected[0], *prompts[0]]
    plain, speculated = (
        Driver(runner, proposers=own, token_cost=0.1).run(quoting, 5, **options) for own in ([], [Lookup()])
    )
    assert speculated.tokens == plain.tokens and speculated.counts.proposed


def test_turns_that_need_their_logits_run_beside_those_sampled_on_the_device(tmp_path):
    _, runner = fast_runner(tmp_path, "llama", ())
    results = []
    for parts in ((), FAST_PARTS):
        for part in parts:
            runner.switch(part, True)
        driver, scoring = Driver(runner), SamplingParams(logprobs=0)
        kinds = [{"search": BeamSearch(2, 1)}, {"temperature": 0.5}, {"score_prompt": scoring}, {"logits": True}, {}]
        turns = [driver.add([5, 6, 7 + n], 2 + n // 4, str(n), **kind) for n, kind in enumerate(kinds)]
        driver.finish()
        scores = [choice.logprob for choice in turns[2].prompt_choices.values()]
        results.append(([turn.tokens for turn in turns], [*scores, *turns[3].choices[1].logits]))
    assert results[0][0] == results[1][0] and len(results[1][1]) == 2 + VOCABULARY
    np.testing.assert_allclose(results[0][1], results[1][1], atol=5e-4)


def test_a_cancel_ends_a_reply_that_is_running_ahead(tmp_path):
    driver = Driver(fast_runner(tmp_path, "llama")[1])
    turn = driver.add([5, 6], 100)
    for _ in range(3):
        driver.step()
    turn.criterion.interrupt()
    driver.finish()
    assert (turn.reason, len(turn.tokens), driver.cache.allocated) == ("cancelled", 4, 0)


def test_a_replay_with_fewer_rows_leaves_the_earlier_rows_pages_alone(tmp_path):
    _, runner = fast_runner(tmp_path, "llama")
    runner.open_cache(8 * 32 * runner.token_bytes)
    memory = runner._pool.memory
    runner.submit([Segment([5 + page], 0, [page]) for page in range(4)]).collect()
    with torch.inference_mode():
        memory[[0, 3]] = 7.0
    three = runner.submit([Segment([9], 0, [page]) for page in (4, 5, 6)]).collect().copy()
    assert len(runner._replays) == 1 and (memory[[0, 3]] == 7).all()
    runner.switch("graphs", False)
    np.testing.assert_allclose(three, runner.submit([Segment([9], 0, [7])]).collect().repeat(3, 0), atol=1e-4)


def test_overridden_embeddings_and_rescoring_work_on_the_fast_path(tmp_path):
    model, runner = fast_runner(tmp_path, "llama")
    runner.open_cache(32 * runner.token_bytes)
    override = {1: model.get_input_embeddings().weight[9].detach().numpy()}
    written = runner.submit([Segment([5, 6, 7], 0, [0], embeddings=override)]).collect().copy()
    np.testing.assert_allclose(written, model(torch.tensor([[5, 9, 7]])).logits[0, -1:].detach(), atol=5e-4)
    runner.submit([Segment([8], 2, [0], read_only=True)]).collect()
    np.testing.assert_allclose(runner.submit([Segment([7], 2, [0], read_only=True)]).collect(), written, atol=5e-4)


def fail(*_, **__):
    raise RuntimeError("no such kernel")


FAULTS = {
    "none": (None, set()),
    "a kernel does not compile": ((ops.KernelAttention, "attend", fail), {"attention", "layers", "graphs"}),
    "a kernel is wrong": ((ops, "gate", lambda wide, _: wide[:, : wide.shape[1] // 2].contiguous()), {"layers"}),
    "a capture fails": ((graphs.Graphs, "capture", fail), {"graphs"}),
    "a replay does nothing": ((graphs.Graphs, "capture", lambda self, work: work() or (lambda: None)), {"graphs"}),
    "sampling is wrong": ((sampler, "_tokens", lambda logits, _: (logits.argmax(1), logits.amax(1))), {"sampling"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_part_that_fails_or_disagrees_is_switched_off_with_a_warning(tmp_path, monkeypatch, caplog, fault):
    patch, broken = FAULTS[fault]
    if patch:
        monkeypatch.setattr(*patch)
    if DEVICE == "cpu":  # or the interpreter would take minutes
        monkeypatch.setattr(loading, "packed_runner", CudaRunner)
        monkeypatch.setattr(part_checks, "LONGEST", 4)
        monkeypatch.setattr(probe, "MINIATURE_LENGTH", 3)
        monkeypatch.setattr(CudaRunner, "warm_up", lambda self: None)
    model = save_tiny_model(tmp_path, "llama", **SMALL)
    runner = open_runner(tmp_path, "float32", device=DEVICE)
    assert {part for part, on in runner.parts.items() if not on} == broken
    assert sum(record.levelname == "WARNING" for record in caplog.records) == bool(broken)
    check(model, [5, 6], Driver(runner).run([5, 6], 2, logprobs=5))


def test_warming_up_captures_every_bucket_and_writes_to_no_page(tmp_path):
    _, runner = fast_runner(tmp_path, "llama")
    runner.open_cache(32 * runner.token_bytes)
    with torch.inference_mode():
        runner._pool.memory.fill_(3)
    if DEVICE == "cpu":
        runner.step_tokens, runner._planner.buckets = 8, runner._planner.buckets[:3]
    runner.warm_up()
    assert set(runner._replays) == set(runner._planner.buckets) and (runner._pool.memory == 3).all()


def test_warming_up_stays_inside_a_table_of_learned_positions(tmp_path):
    model = save_tiny_model(tmp_path, "gpt2", max_position_embeddings=32).to(DEVICE)
    runner, rows = CudaRunner(model, DEVICE, "float32"), []
    model.register_forward_pre_hook(lambda _, __, given: rows.append(given["position_ids"].shape[1]), with_kwargs=True)
    runner.warm_up()
    assert max(rows) == runner.step_tokens


@pytest.mark.skipif(DEVICE != "cuda", reason="there is no CUDA device")
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma2", "gpt2", "lfm2"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "float32"])
def test_on_cuda_every_part_that_applies_passes_its_check(tmp_path, architecture, precision):
    save_tiny_model(tmp_path, architecture)
    runner = open_runner(tmp_path, precision, device="cuda")
    off = {part for part, on in getattr(runner, "parts", {}).items() if not on}
    assert off == ({"layers"} if architecture == "gpt2" else set())
    assert Driver(runner).run(random_tokens(300), 5).reason == "length"
