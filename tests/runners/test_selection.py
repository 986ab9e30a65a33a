import numpy as np
import pytest

from tests.support.loading import assert_same_scores
from tests.support.models import logits_of, open_runner, save_tiny_model
from warmchat.errors import StartupError
from warmchat.runners import choice
from warmchat.runners.cpu import compiled_model as fused
from warmchat.runners.hf import paged_attention


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("gpt2", {}, "not this gpt2"),
        ("llama", {"intermediate_size": 100}, "multiples"),
        ("llama", {"hidden_act": "relu"}, "no relu activation"),
        ("phi3", {"partial_rotary_factor": 0.25}, "multiples"),
    ],
)
def test_a_model_that_the_kernels_do_not_cover_runs_packed(tmp_path, caplog, architecture, changes, reason):
    save_tiny_model(tmp_path, architecture, **changes)
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision) == ("packed", "int8")
    assert reason in caplog.text


def test_a_cpu_that_the_kernels_do_not_cover_runs_floats(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "llama")
    monkeypatch.setattr(choice, "unsupported_reason", lambda: "it has no AVX2")
    assert open_runner(tmp_path).precision == "float32" and "no AVX2" in caplog.text
    with pytest.raises(StartupError, match=r"--precision int8 .*no AVX2"):
        open_runner(tmp_path, "int8")


@pytest.mark.parametrize("architecture", ["gemma4_text", "gemma4_text with experts", "qwen3_next"])
def test_a_float_precision_runs_a_family_that_is_not_dense(tmp_path, architecture):
    model = save_tiny_model(tmp_path, architecture)
    runner = open_runner(tmp_path, "float32")
    assert runner.name == ("stock" if architecture == "qwen3_next" else "packed")
    assert_same_scores(runner, model, 2e-3)


def test_a_runner_that_fails_its_probe_gives_way_to_the_next(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "llama")
    frequencies = fused.rope_frequencies
    monkeypatch.setattr(fused, "rope_frequencies", lambda spec: frequencies(spec)[..., ::-1].copy())
    assert open_runner(tmp_path).name == "packed"
    visible = paged_attention._visible
    monkeypatch.setattr(paged_attention, "_visible", lambda *arguments: visible(*arguments).flip(1))
    assert open_runner(tmp_path).name == "stock"
    assert caplog.text.count("its logits differ") == 3


def test_a_window_that_lives_only_in_the_mask_is_not_ignored(tmp_path, caplog):
    save_tiny_model(tmp_path, "gpt2", sliding_window=500)
    assert open_runner(tmp_path, "float32").name == "stock"
    assert "only in its mask" in caplog.text


def test_a_window_that_llama_ignores_does_not_cost_it_the_packed_runner(tmp_path):
    save_tiny_model(tmp_path, "llama", sliding_window=500)
    assert open_runner(tmp_path, "float32").name == "packed"


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precisions_run_packed_with_half_the_cache(tmp_path, precision):
    save_tiny_model(tmp_path, "llama")
    half, full = open_runner(tmp_path, precision), open_runner(tmp_path, "float32")
    assert (half.name, 2 * half.token_bytes) == ("packed", full.token_bytes)
    np.testing.assert_allclose(logits_of(half, [5, 6, 7])[-1], logits_of(full, [5, 6, 7])[-1], atol=0.15)
