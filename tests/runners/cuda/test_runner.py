"""Graphs, overlapped steps and sampling on the device, under the engine."""

import gc
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from tests.support.device import DEVICE, require_triton

require_triton()

import itertools

from tests.support.cuda_runners import check, packed_runner, tiny_runner
from tests.support.engines import Driver
from tests.support.kernels import PLACE
from tests.support.models import VOCABULARY, save_tiny_model
from warmchat.engine.beams import BeamSearch
from warmchat.engine.speculative.lookup import Lookup
from warmchat.runners.cuda.graphs import Graphs
from warmchat.runners.interface import Segment
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.penalties import Penalties


@dataclass
class Penalising:
    """A logits processor whose mask depends on the reply's last token, as a grammar's does."""

    penalties: Penalties = field(default_factory=lambda: Penalties([5, 6], 1.5, 0.5, 0.5))

    def edits(self, reply):
        allowed = np.full(VOCABULARY // 8 + 1, 0b01010101 << sum(reply[-1:]) % 2 ^ 255, np.uint8)
        return self.penalties.edits(reply, np.array([9], np.int32), np.ones(1, np.float32), allowed)

    def forced(self, reply):
        return []


@dataclass
class Dictating:
    """A logits processor that forces the whole reply."""

    reply: list

    def edits(self, reply):
        token = np.array(self.reply[len(reply) : len(reply) + 1], np.int32)
        return Penalties([]).edits(reply, token, np.full(len(token), 99, np.float32), None)

    def forced(self, reply):
        return []


def count_overlapped(runner):
    """A list that gets an entry for each step that is submitted before the last one's tokens are known."""
    overlapped, submit = [], runner.submit

    def counting(batch, after=None):
        overlapped.extend([batch] if after else [])
        return submit(batch, after)

    runner.submit = counting
    return overlapped


@pytest.mark.long
def test_running_ahead_and_speculating_give_the_reference_paths_tokens(tmp_path):
    model, runner = tiny_runner(tmp_path, "llama")
    prompts, options = [[5, 6] * 14, [7]], {"temperature": 0.3, "seed": 4}
    expected = [Driver(packed_runner(model, ())).run(prompt, 10, **options).tokens for prompt in prompts]
    driver, overlapped = Driver(runner), count_overlapped(runner)
    turns = [driver.add(prompt, 10, str(len(prompt)), **options) for prompt in prompts]
    turns[1].criterion.end_tokens = {expected[1][4]}  # it ends while its next step is under way
    driver.finish()
    assert [turn.tokens for turn in turns] == [expected[0], expected[1][: expected[1].index(expected[1][4]) + 1]]
    assert len(overlapped) >= 5 and driver.cache.allocated == 0
    quoting = [*prompts[0], *expected[0], *prompts[0]]
    plain, speculated = (
        Driver(runner, proposers=own, token_cost=0.1).run(quoting, 5, **options) for own in ([], [Lookup()])
    )
    assert speculated.tokens == plain.tokens and speculated.counts.proposed


def test_penalties_and_masks_keep_steps_overlapped_and_give_the_hosts_tokens(tmp_path):
    model, runner = tiny_runner(tmp_path, "llama")
    overlapped, options = count_overlapped(runner), {"temperature": 0.7, "top_p": 0.9}
    on_host, on_device = (
        Driver(each).run([5, 6], 8, logits_processor=Penalising(), **options).tokens
        for each in (packed_runner(model, ()), runner)
    )
    assert on_device == on_host and len(overlapped) >= 5
    assert all((before + after) % 2 for before, after in itertools.pairwise(on_device))


def test_a_turn_that_waits_for_a_place_does_not_stop_the_overlap(tmp_path):
    model, runner = tiny_runner(tmp_path, "llama")
    driver, overlapped = Driver(runner, max_running=1), count_overlapped(runner)
    turns = [driver.add([5, last], 5, str(last), logprobs=5) for last in (6, 7)]
    while not turns[0].reason:
        driver.step()
    assert len(overlapped) >= 3 and turns[1].was_queued and not turns[1].tokens
    driver.finish()
    check(model, [5, 7], turns[1])


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "granitemoehybrid with Mamba", "qwen4_moe_text"])
def test_a_recurrent_state_survives_a_step_too_many_and_rejected_drafts(tmp_path, architecture):
    model, runner = tiny_runner(tmp_path, architecture)
    prompt, overlapped = [5, 6, 7], count_overlapped(runner)
    tokens = Driver(runner, states=16).run(prompt, 3).tokens
    driver = Driver(runner, proposers=[Lookup()], token_cost=0.1, states=16)
    assert driver.run(prompt, 9, ends=tokens[-1:], drafts=0).tokens == tokens and overlapped
    prompt += tokens + prompt
    turn = driver.run(prompt, 5, logprobs=10, logits_processor=Dictating([*tokens[:2], 1, 2, 1]))
    assert turn.cached == 5 and turn.counts.proposed > turn.counts.accepted > 0
    check(model, prompt, turn)


def test_turns_that_need_their_logits_run_beside_those_sampled_on_the_device(tmp_path):
    model, runner = tiny_runner(tmp_path, "llama")
    results = []
    for each in (packed_runner(model, ()), runner):
        driver, scoring = Driver(each), SamplingParams(logprobs=0)
        kinds = [{"search": BeamSearch(2, 1)}, {"temperature": 0.5}, {"score_prompt": scoring}, {"logits": True}, {}]
        turns = [driver.add([5, 6, 7 + n], 2 + n // 4, str(n), **kind) for n, kind in enumerate(kinds)]
        driver.finish()
        scores = [choice.logprob for choice in turns[2].prompt_choices.values()]
        results.append(([turn.tokens for turn in turns], [*scores, *turns[3].choices[1].logits]))
    assert results[0][0] == results[1][0] and len(results[1][1]) == 2 + VOCABULARY
    np.testing.assert_allclose(results[0][1], results[1][1], atol=5e-4)


def test_a_cancel_ends_a_reply_that_is_running_ahead(tmp_path):
    driver = Driver(tiny_runner(tmp_path, "llama")[1])
    turn = driver.add([5, 6], 100)
    for _ in range(3):
        driver.step()
    turn.criterion.interrupt()
    driver.finish()
    assert (turn.reason, len(turn.tokens), driver.cache.allocated) == ("cancelled", 4, 0)


def test_a_replay_with_fewer_rows_leaves_the_earlier_rows_pages_alone(tmp_path):
    _, runner = tiny_runner(tmp_path, "llama")
    runner.open_cache(8 * 32 * runner.token_bytes)
    memory = runner._pool.memory
    runner.submit([Segment([5 + page], 0, [page]) for page in range(4)]).collect()
    with torch.inference_mode():
        memory[[0, 3]] = 7.0
    three = runner.submit([Segment([9], 0, [page]) for page in (4, 5, 6)]).collect().copy()
    assert len(runner._steps.replays) == 1 and (memory[[0, 3]] == 7).all()
    runner.switch("graphs", False)
    np.testing.assert_allclose(three, runner.submit([Segment([9], 0, [7])]).collect().repeat(3, 0), atol=1e-4)


@pytest.mark.parametrize("is_fused", [True, False], ids=["fused layers", "own layers"])
def test_overridden_embeddings_and_rescoring_work_on_the_fast_path(tmp_path, is_fused):
    model, runner = tiny_runner(tmp_path, "llama", is_fused=is_fused)
    runner.open_cache(32 * runner.token_bytes)
    override = {1: model.get_input_embeddings().weight[9].detach().numpy()}
    written = runner.submit([Segment([5, 6, 7], 0, [0], embeddings=override)]).collect().copy()
    np.testing.assert_allclose(written, model(torch.tensor([[5, 9, 7]])).logits[0, -1:].detach(), atol=5e-4)
    runner.submit([Segment([8], 2, [0], read_only=True)]).collect()
    np.testing.assert_allclose(runner.submit([Segment([7], 2, [0], read_only=True)]).collect(), written, atol=5e-4)


def test_warming_up_captures_every_bucket_and_writes_to_no_page_or_state(tmp_path):
    _, runner = tiny_runner(tmp_path, "lfm2")
    runner.open_cache(32 * runner.token_bytes + 4 * runner.state_bytes)
    memories = runner._pool.memory.fill_(3), runner._states.fill_(3)
    if DEVICE == "cpu":
        runner.step_tokens, runner._steps.planner.buckets = 8, runner._steps.planner.buckets[:3]
    runner.warm_up()
    assert set(runner._steps.replays) == set(runner._steps.planner.buckets) and all(
        (each == 3).all() for each in memories
    )


def test_warming_up_stays_inside_a_table_of_learned_positions(tmp_path):
    runner, rows = packed_runner(save_tiny_model(tmp_path, "gpt2", max_position_embeddings=32), ()), []
    runner._model.register_forward_pre_hook(
        lambda _, __, given: rows.append(given["position_ids"].shape[1]), with_kwargs=True
    )
    runner.warm_up()
    assert max(rows) == runner.step_tokens


@pytest.mark.skipif(DEVICE != "cuda", reason="there is no CUDA device")
def test_the_garbage_collector_cannot_destroy_a_graph_while_another_is_captured():
    total, thresholds = torch.zeros(1, device=DEVICE), gc.get_threshold()
    old = [Graphs(PLACE).capture(lambda: total + 1)]

    def work():
        if torch.cuda.is_current_stream_capturing():
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            gc.set_threshold(1, 1, 1)
        total.add_(len([[] for _ in range(100)]))

    try:
        replay = Graphs(PLACE).capture(work)
    finally:
        gc.set_threshold(*thresholds)
    total.zero_()
    replay()
    assert total.item() == 100 and gc.isenabled()
