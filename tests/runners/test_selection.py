import numpy as np
import pytest

from tests.support.models import open_runner, save_tiny_model
from warmchat.errors import StartupError
from warmchat.runners.cpu import packed_weights
from warmchat.runners.cpu import runner as fused
from warmchat.runners.hf import paged_attention
from warmchat.runners.interface import Segment


def logits_of(runner):
    runner.open_cache(1 << 20)
    return runner.submit([Segment([5, 6, 7], 0, [0])]).collect()


@pytest.mark.parametrize(
    ("architecture", "changes", "reason"),
    [
        ("gpt2", {}, "not this gpt2"),
        ("llama", {"intermediate_size": 100}, "multiples"),
        ("llama", {"mlp_bias": True}, "bias"),
    ],
)
def test_a_model_that_the_kernels_do_not_cover_runs_packed(tmp_path, caplog, architecture, changes, reason):
    save_tiny_model(tmp_path, architecture, **changes)
    runner = open_runner(tmp_path)
    assert (runner.name, runner.precision) == ("packed", "float32")
    assert reason in caplog.text
    with pytest.raises(StartupError, match=f"--precision int8 .*{reason}"):
        open_runner(tmp_path, "int8")


def test_a_runner_that_fails_its_probe_gives_way_to_the_next(tmp_path, monkeypatch, caplog):
    save_tiny_model(tmp_path, "llama")
    rotations = fused._rotations
    monkeypatch.setattr(fused, "_rotations", lambda *arguments: rotations(*arguments)[::-1].copy())
    assert open_runner(tmp_path).name == "packed"
    visible = paged_attention._visible
    monkeypatch.setattr(paged_attention, "_visible", lambda *arguments: visible(*arguments).flip(1))
    assert open_runner(tmp_path).name == "stock"
    assert caplog.text.count("differ from the stock forward pass") == 3


def test_a_window_that_lives_only_in_the_mask_is_not_ignored(tmp_path, caplog):
    save_tiny_model(tmp_path, "llama", sliding_window=500)
    assert open_runner(tmp_path, "float32").name == "stock"
    assert "only in its mask" in caplog.text


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precisions_run_packed_with_half_the_cache(tmp_path, precision):
    save_tiny_model(tmp_path, "llama")
    half, full = open_runner(tmp_path, precision), open_runner(tmp_path, "float32")
    assert (half.name, 2 * half.token_bytes) == ("packed", full.token_bytes)
    np.testing.assert_allclose(logits_of(half), logits_of(full), atol=0.15)


def test_packed_weights_are_reused_unless_damaged_or_outdated(tmp_path, monkeypatch):
    packings, write = [], packed_weights._write
    monkeypatch.setattr(packed_weights, "_write", lambda *arguments: packings.append(write(*arguments)))
    save_tiny_model(tmp_path, "llama")
    expected = logits_of(open_runner(tmp_path))
    assert (logits_of(open_runner(tmp_path)) == expected).all()
    assert len(packings) == 1

    (weights,) = tmp_path.glob("cache/packed/*/weights.bin")
    weights.write_bytes(b"\x55" + weights.read_bytes()[1:])
    assert (logits_of(open_runner(tmp_path)) == expected).all()
    assert len(packings) == 2

    save_tiny_model(tmp_path, "llama", initializer_range=0.11)
    assert (logits_of(open_runner(tmp_path)) != expected).any()
