"""The memory plan, against what real runners allocate."""

import re

import pytest

from tests.support.device import require_triton
from tests.support.loading import find, load, set_free_memory
from tests.support.models import open_runner, save_tiny_model
from tests.support.scripted import ScriptedRunner
from warmchat.cache import hybrid
from warmchat.errors import StartupError
from warmchat.serving.load import kv_memory
from warmchat.serving.load.kv_memory import full_context_bytes, size_kv
from warmchat.serving.load.memory_plan import Room
from warmchat.serving.load.plan import check_fit, plan_models, with_kv
from warmchat.settings import Settings

MB, GB = 1 << 20, 1 << 30
CONTEXT = 8000


@pytest.fixture(autouse=True)
def few_states(monkeypatch):
    """Then a tiny model's states take less than its KV, as a real model's do at a long context."""
    monkeypatch.setattr(hybrid, "WANTED_BYTES", MB)


def budget(size):
    return Room("cpu", int(size), is_budget=True, on_host=GB, is_enforced=True)


@pytest.mark.parametrize(
    ("architecture", "precision", "kind"),
    [
        ("llama", "int8", "fused"),
        ("lfm2", "int8", "fused"),
        ("llama", "bfloat16", "packed"),
        ("lfm2", "float32", "stock"),
        ("bloom", "float32", "stock"),
    ],
)
def test_the_memory_for_a_full_context_holds_it_and_little_more(tmp_path, architecture, precision, kind):
    save_tiny_model(tmp_path, architecture)
    runner = open_runner(tmp_path, precision)
    assert runner.name == kind
    assert CONTEXT <= runner.open_cache(full_context_bytes(runner, CONTEXT)).capacity <= CONTEXT + 64


def test_so_it_does_on_cudas_fused_layers_whose_states_take_half(tmp_path):
    require_triton()
    from tests.support.cuda_runners import tiny_runner

    _, runner = tiny_runner(tmp_path, "lfm2")
    assert CONTEXT <= runner.open_cache(full_context_bytes(runner, CONTEXT)).capacity <= CONTEXT + 64


def test_the_kv_memory_that_a_refusal_advises_is_enough_for_a_hybrid_with_a_draft_model(tmp_path):
    save_tiny_model(tmp_path / "model", "lfm2", max_position_embeddings=CONTEXT)
    save_tiny_model(tmp_path / "draft", "llama", num_hidden_layers=8)
    given = {"precision": "int8", "draft_model": str(tmp_path / "draft"), "context": CONTEXT}
    with pytest.raises(StartupError, match="the KV cache holds only") as refusal:
        load(tmp_path / "model", tmp_path / "cache", kv_memory="2MB", **given)
    advised = re.search(r"--kv-memory (\d+MB)", str(refusal.value))[1]
    model = load(tmp_path / "model", tmp_path / "cache", kv_memory=advised, **given)
    assert min(model.cache.capacity, model.draft.cache.capacity) >= model.context == CONTEXT


def test_a_draft_models_weights_and_kv_are_parts_of_their_own(tmp_path):
    folders = tmp_path / "model", tmp_path / "draft"
    models = [save_tiny_model(each, "llama", num_hidden_layers=n) for each, n in zip(folders, (3, 1), strict=True)]
    runners = [open_runner(each, "float32") for each in folders]
    plan = plan_models(list(map(find, folders)), Settings(precision="float32"), budget(64 * MB))
    plan = with_kv(plan, runners, 100, None)
    for part, model, runner in zip((plan.model, plan.draft), models, runners, strict=True):
        assert part.weights == int(1.1 * sum(each.nbytes for each in model.parameters()))
        runner.open_cache(part.kv)
        assert 0.98 * part.kv < runner.pool.memory.nbytes <= part.kv
    assert (plan.model.kv, plan.draft.kv) == (12 * MB, 4 * MB)


def test_a_runner_that_fell_back_to_floats_counts_as_floats(tmp_path):
    floats = sum(each.nbytes for each in save_tiny_model(tmp_path, "llama").parameters())
    plan = plan_models([find(tmp_path)], Settings(), budget(GB))
    assert plan.model.choice.precision == "int8"
    assert with_kv(plan, [open_runner(tmp_path, "float32")], 100, None).model.weights == int(1.1 * floats)


def test_a_budget_chooses_the_precision_whatever_is_free(tmp_path, monkeypatch):
    save_tiny_model(tmp_path, "llama", num_hidden_layers=6)
    set_free_memory(monkeypatch, 1)
    roomy = plan_models([find(tmp_path)], Settings(), budget(GB))
    tight = plan_models([find(tmp_path)], Settings(), budget(1.1 * roomy.total))
    assert [each.model.choice.precision for each in (roomy, tight)] == ["int8", "int4"]


@pytest.mark.parametrize(
    ("size", "kv", "advice"),
    [
        (4, "4MB", r"it would fit with a --kv-memory below \d\.\dMB"),
        (1, "256KB", "it would fit with --precision int8"),
        (1, "4MB", "about 0K parameters would fit at int. beside --kv-memory"),
    ],
)
def test_a_budget_must_hold_the_kv_memory_too_and_its_refusal_has_advice(tmp_path, size, kv, advice):
    save_tiny_model(tmp_path, "llama")
    plan = plan_models([find(tmp_path)], Settings(precision="float32", kv_memory=kv), budget(size * MB))
    with pytest.raises(StartupError, match=rf"all models together have {size}\.0MB \(--model-memory\); {advice}"):
        check_fit(plan)


@pytest.mark.parametrize(
    ("device", "free", "shared", "full_context", "expected"),
    [
        ("cpu", 16, None, 1, 2),
        ("cpu", 16, None, 3, 3),
        ("cpu", 3, None, 3, 1.5),
        ("cuda", 16, None, 1, 12),
        ("cuda", 16, None, 15, 12),
        ("cpu", 0, 6, 1, 1.5),
        ("cpu", 0, 40, 1, 2),
        ("cpu", 0, 40, 3, 3),
        ("cuda", 0, 40, 1, 10),
        ("cuda", 0, 40, 30, 19),
    ],
)
def test_the_default_kv_memory_is_as_documented(monkeypatch, device, free, shared, full_context, expected):
    """All sizes are in GB, and the weights take 2."""
    monkeypatch.setattr(kv_memory, "free_memory", lambda _: free * GB)
    runner = ScriptedRunner()
    runner.device = device
    (size,) = size_kv([runner], full_context * GB // runner.token_bytes, None, shared and shared * GB, 2 * GB)
    assert size == pytest.approx(expected * GB, rel=0.001)
