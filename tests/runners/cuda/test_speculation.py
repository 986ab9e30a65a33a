"""Draft models and draft heads on the CUDA layers, with their steps as graphs."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.device import DEVICE, DTYPES, ERROR, require_triton

require_triton()
pytest.importorskip("gguf")
pytest.importorskip("pydantic")

from tests.support.cuda_runners import SMALL, fused_runner, packed_runner, save_small_model, tiny_runner
from tests.support.draft_heads import CLUSTERED, MTP_LAYERS, add_mtp, save_assistant
from tests.support.engines import Driver
from tests.support.head_drafts import TOKENS, assistant_drafts, greedy_drafts, mtp_drafts
from tests.support.loading import find, load
from tests.support.models import VOCABULARY, save_tiny_model
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.head_drafter import HeadDrafter
from warmchat.errors import Unsuitable
from warmchat.models.draft_heads.find import own_head
from warmchat.runners.cuda.fused import draft_steps
from warmchat.runners.cuda.fused.draft_heads import MtpHead
from warmchat.runners.cuda.loading import add_cuda_draft_head
from warmchat.runners.cuda.runner import CudaRunner
from warmchat.runners.cuda.steps import Steps
from warmchat.runners.probe import relative_errors
from warmchat.serving.load import loading

# So hot that the shared noise decides most tokens, as two random models agree on nothing else.
HOT = {"temperature": 20.0, "seed": 3, "noise_keys": np.random.default_rng(0).integers(1 << 62, size=VOCABULARY)}


@pytest.fixture(autouse=True)
def short_warm_up(monkeypatch):
    if DEVICE == "cpu":  # or the interpreter would take minutes
        monkeypatch.setattr(CudaRunner, "warm_up", lambda self: None)
        monkeypatch.setattr(Steps, "capture_all", lambda self: None)


def save_with_mtp(folder):
    save_small_model(folder, "qwen3_5_text", **MTP_LAYERS)
    add_mtp(folder)


def add_head(runner, folder):
    head = add_cuda_draft_head(runner, own_head(find(folder), lambda *_: None), lambda *_: None)
    runner.open_cache(1024 * runner.token_bytes + 8 * runner.state_bytes)
    return head


def allow_only_graphs(monkeypatch):
    monkeypatch.delattr(Steps, "_run_once")


def test_a_prediction_layer_drafts_as_transformers_does_across_chunks_and_replays(tmp_path, monkeypatch):
    save_with_mtp(tmp_path)
    runner, lengths = fused_runner(find(tmp_path)), (3, 7, 2)
    head = add_head(runner, tmp_path)
    allow_only_graphs(monkeypatch)
    monkeypatch.setattr(draft_steps, "MOST_SEQUENCES", 2)
    ours = greedy_drafts(runner, head, lengths, chunk=3)
    np.testing.assert_allclose(ours, [mtp_drafts(tmp_path, length) for length in lengths], atol=2e-3)


@pytest.mark.parametrize("changes", [{}, CLUSTERED], ids=["whole head", "centroids"])
def test_an_assistant_drafts_as_transformers_does(tmp_path, monkeypatch, changes):
    sizes = {"vocab_size": 384, "vocab_size_per_layer_input": 384, "num_attention_heads": SMALL["num_attention_heads"]}
    model = save_tiny_model(folder := tmp_path / "tiny", "gemma4_text", **sizes)
    assistant = save_assistant(tmp_path / "tiny-assistant", model.config, **changes)
    runner, lengths = fused_runner(find(folder)), (3,) if changes else (20,)  # the latter is more than a window
    head = add_head(runner, folder)
    allow_only_graphs(monkeypatch)
    ours = greedy_drafts(runner, head, lengths)
    expected = np.stack([assistant_drafts(model, assistant, length) for length in lengths])
    if changes:
        expected[expected == expected.min(-1, keepdims=True)] = -np.inf
    np.testing.assert_allclose(ours, expected, atol=2e-3)


def test_a_seeded_reply_is_the_same_with_a_draft_model(tmp_path, monkeypatch):
    model, runner = tiny_runner(tmp_path / "model", "llama", num_hidden_layers=1)
    small = tiny_runner(tmp_path / "draft", "qwen3", num_hidden_layers=1)[1]
    expected = Driver(packed_runner(model, ())).run(TOKENS[:3], 12, **HOT).tokens
    allow_only_graphs(monkeypatch)
    drafter = DraftModel(small, small.open_cache(256 * small.token_bytes), 256, VOCABULARY, 0.01)
    turn = Driver(runner, proposers=[drafter], token_cost=0.1).run(TOKENS[:3], 12, drafts=3, **HOT)
    assert turn.tokens == expected and turn.counts.accepted >= 6


def test_a_seeded_reply_is_the_same_with_a_prediction_layer(tmp_path):
    save_with_mtp(tmp_path)
    runner = fused_runner(find(tmp_path))
    expected = Driver(runner, states=16).run(TOKENS[:2], 7, **HOT).tokens
    head, driver = add_head(runner, tmp_path), Driver(runner, token_cost=0.1, states=16)
    driver.engine._core.speculator.add(HeadDrafter(head, driver.cache, VOCABULARY, 0.01))
    turn = driver.run(TOKENS[:2], 7, drafts=2, **HOT)
    assert turn.tokens == expected and turn.counts.accepted >= 3


def test_a_prediction_layer_in_16_bits_drafts_alike_and_capturing_it_writes_nothing(tmp_path, monkeypatch):
    save_with_mtp(tmp_path)
    runner = fused_runner(find(tmp_path), DTYPES[-1])
    head = add_head(runner, tmp_path)
    monkeypatch.undo()
    head.steps.planner.buckets = head.steps.planner.buckets[:2]
    memories = runner._pool.memory.fill_(3), runner._states.fill_(3)
    with runner._on_device():
        head.steps.capture_all()
    assert len(head.steps.replays) == 2 and all((each == 3).all() for each in memories)
    errors = relative_errors(greedy_drafts(runner, head, [4])[0, :1], mtp_drafts(tmp_path, 4)[:1])
    assert errors.max() < 3 * ERROR[DTYPES[-1]]


def test_a_load_gives_the_cuda_layers_the_models_own_head(tmp_path, monkeypatch):
    save_with_mtp(tmp_path)
    monkeypatch.setattr(loading, "load_runner", lambda choice, *_: fused_runner(choice.checkpoint))
    monkeypatch.setattr(loading, "profiled", lambda model, *_: replace(model, step_time=1.0))
    model = load(tmp_path, tmp_path / "cache", device=DEVICE)
    assert "prediction layer" in model.notes["draft"] and model.head.head.steps.replays


def test_a_head_whose_kernels_fail_leaves_the_runner_as_it_was(tmp_path, monkeypatch):
    save_with_mtp(tmp_path)
    runner = fused_runner(find(tmp_path))
    sizes = runner.token_bytes, runner.state_bytes
    monkeypatch.setattr(MtpHead, "follow", lambda *_: 1 / 0)
    with pytest.raises(Unsuitable, match="division by zero"):
        add_head(runner, tmp_path)
    assert (runner.token_bytes, runner.state_bytes) == sizes and runner.parts["graphs"]
    assert Driver(runner).run([5], 1).reason == "length"
