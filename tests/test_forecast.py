"""`warmchat models MODEL` says, without the weights, what loading the model then does."""

import re
import shutil

import pytest
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from typer.testing import CliRunner

from tests.support.fp4 import save_tiny_fp4
from tests.support.gguf_files import save_tiny_gguf, write_gguf
from tests.support.loading import set_free_memory
from tests.support.models import save_tiny_model, tiny_config
from warmchat import cli
from warmchat.errors import StartupError
from warmchat.models.files import outline
from warmchat.models.files.locate import previewed
from warmchat.serving.load import loading
from warmchat.settings import Settings
from warmchat.sizes import format_size


def described(name, *flags):
    result = CliRunner().invoke(cli.app, ["models", str(name), "--device", "cpu", *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    rows = {}
    for label, text in (line.split(maxsplit=1) for line in result.stdout.splitlines()):
        rows[label] = f"{rows[label]}; {text}" if label in rows else text
    return rows


def load(name, tmp_path, precision="auto"):
    flags = {"device": "cpu", "threads": 1, "kv_memory": "4MB", "disk_cache": 0, "precision": precision}
    return loading.load_model(Settings(model=name, cache_dir=tmp_path / "cache", **flags), lambda *_: None)


@pytest.mark.parametrize(
    ("save", "tag", "precision", "reason"),
    [
        (lambda folder: save_tiny_model(folder, "llama"), "", "auto", None),
        (lambda folder: save_tiny_model(folder, "llama"), "", "bfloat16", "no --precision bfloat16"),
        (lambda folder: save_tiny_model(folder, "bloom"), "", "auto", "not this bloom.*attention interface"),
        (lambda folder: save_tiny_model(folder, "gpt2", sliding_window=500), "", "auto", "only in its mask"),
        (lambda folder: save_tiny_fp4(folder, "mixtral", "own file"), "", "auto", "not this mixtral$"),
        (lambda folder: save_tiny_gguf(folder / "tiny-Q8_0.gguf", kinds=["Q8_0"]), ":Q8_0", "auto", None),
    ],
    ids=["fused", "floats", "own attention", "window", "NVFP4 experts", "GGUF"],
)
def test_it_agrees_with_the_loader(hub, tmp_path, monkeypatch, save, tag, precision, reason):
    monkeypatch.setattr(outline, "FIRST_BYTES", 100)
    save(folder := tmp_path / "source/tiny")
    hub.publish("org/tiny", folder)
    before = described(name := f"org/tiny{tag}", "--precision", precision)
    assert not [file for file in hub.downloads if file.endswith((".safetensors", ".gguf"))] and hub.part_bytes < 40_000
    assert before["files"].endswith("not downloaded") and before["fits"].startswith("yes")
    assert re.search(reason, before["slower"]) if reason else "slower" not in before

    plans, reserve = [], loading.reserve
    monkeypatch.setattr(loading, "reserve", lambda plan, share: plans.append(plan) or reserve(plan, share))
    runner = load(name, tmp_path, precision).runner
    runner.close()
    assert before["runner"] == f"{runner.name}, {runner.precision}"
    assert before["memory"].startswith(f"{format_size(plans[-1].weights)},")
    for place in (name, next(folder.glob("*.gguf"), folder)):
        after = described(place, "--precision", precision)
        assert after["files"] == before["files"].replace("not downloaded", "on disk")
        assert (after["runner"], after["memory"]) == (before["runner"], before["memory"])


def test_a_model_that_does_not_fit_gets_the_loaders_own_refusal(hub, tmp_path, monkeypatch):
    save_tiny_model(tmp_path / "tiny", "gpt2")
    hub.publish("org/tiny", tmp_path / "tiny")
    set_free_memory(monkeypatch, 100_000)
    with pytest.raises(StartupError, match="does not fit") as refusal:
        load("org/tiny", tmp_path)
    assert described("org/tiny")["fits"] == f"no: {refusal.value}"


def test_a_split_gguf_in_a_folder_gives_the_config_that_its_tensors_hold(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(outline, "FIRST_BYTES", 100)
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](tiny_config("llama", head_dim=32), "cpu")
    divisors = {"rope_freqs.weight": (1e4 ** -(torch.arange(16) / 16) / scaled).numpy()}
    path = tmp_path / "source/tiny/Q8_0/m-Q8_0.gguf"
    save_tiny_gguf(path, "llama", kinds=["Q8_0"], tensors=divisors, split_max_tensors=9)
    shutil.rmtree(tmp_path / "source/tiny/Q8_0-source")
    hub.publish("org/tiny", tmp_path / "source/tiny")
    with previewed("org/tiny:Q8_0", None) as (checkpoint, is_here):
        assert not is_here and checkpoint.config.rope_parameters["factor"] == pytest.approx(8)


def test_a_ggufs_projector_is_outlined_with_it(hub, tmp_path):
    save_tiny_gguf(tmp_path / "tiny/Q8_0/tiny-Q8_0.gguf", "gemma3_text", "gemma3")
    shutil.rmtree(tmp_path / "tiny/Q8_0-source")
    tower = {"v.patch_embd.weight": torch.zeros(4, 4).numpy()}
    write_gguf(tmp_path / "tiny/mmproj-F16.gguf", "clip", {"projector_type": "gemma3"}, tower)
    hub.publish("org/tiny", tmp_path / "tiny")
    with previewed("org/tiny:Q8_0", None) as (checkpoint, _):
        assert checkpoint.container.projector.name == "mmproj-F16.gguf" and not hub.downloads


def test_a_damaged_file_is_named(hub, tmp_path):
    (tmp_path / "tiny").mkdir()
    (tmp_path / "tiny/tiny-Q8_0.gguf").write_bytes(b"<html>" * 100)
    hub.publish("org/tiny", tmp_path / "tiny")
    result = CliRunner().invoke(cli.app, ["models", "org/tiny:Q8_0"], catch_exceptions=False)
    assert result.exit_code == 1 and "read org/tiny/tiny-Q8_0.gguf: it is not a GGUF file" in result.output
