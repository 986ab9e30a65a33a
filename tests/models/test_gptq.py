"""GPTQ checkpoints with the `gptq` extra, against the float model with the weights that they stand for."""

import logging
import sys
from importlib.util import find_spec

import numpy as np
import psutil
import pytest
import torch

from tests.support.device import DEVICE
from tests.support.engines import Driver
from tests.support.models import VOCABULARY, open_runner
from tests.support.prequantised import quantise_checkpoint, save_tiny_quantised
from tests.support.servers import ServerProcess
from tests.support.wire import Wire
from tests.support.wrapped import as_published, save_wrapped_model
from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.weights.gptq import load_gptq, uses_gptq_extra
from warmchat.runners.probe import probe_tokens

needs_extra = pytest.mark.skipif(not find_spec("gptqmodel"), reason="the gptq extra is not installed: make test-gptq")

SCHEMES = {
    "symmetric": {},
    "act-order": {"desc_act": True, "group_size": 64},
    "asymmetric": {"sym": False, "group_size": 16},
    "second format": {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2"},
    "8 bits, one group": {"bits": 8, "group_size": -1},
    "2 bits": {"bits": 2, "sym": False},
}


def leave_little_memory(monkeypatch):
    memory = psutil.virtual_memory()._replace(available=900_000)  # enough for the quantised weights only
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def check_two_sessions(runner, model, tolerance):
    driver, prompt = Driver(runner), list(range(10, 60))
    for session, cached in (("first", 0), ("second", 49)):
        turn = driver.run(prompt, 4, session, logprobs=VOCABULARY)
        with torch.no_grad():
            expected = model(torch.tensor([prompt + turn.tokens[:-1]])).logits[0, -4:].log_softmax(-1)
        for choice, row in zip(turn.choices, expected, strict=True):
            tokens, scores = zip(*choice.alternatives, strict=True)
            np.testing.assert_allclose(scores, row[list(tokens)], atol=tolerance)
        assert turn.cached == cached


@needs_extra
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_checkpoint_runs_packed_and_equals_its_float_model(tmp_path, scheme):
    model, runner = save_tiny_quantised(tmp_path, "qwen2", **SCHEMES[scheme]), open_runner(tmp_path, "float32")
    assert (runner.name, runner.precision) == ("packed", "float32")
    check_two_sessions(runner, model, 2e-4)


@needs_extra
@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "2 bits"])
def test_the_library_reads_the_same_weights_as_the_server_does_without_it(tmp_path, scheme):
    save_tiny_quantised(tmp_path, **SCHEMES[scheme])
    checkpoint = Checkpoint("tiny", tmp_path)
    for name, weights in load_gptq(checkpoint, "cpu", "float32").state_dict().items():
        torch.testing.assert_close(checkpoint.tensor(name), weights, rtol=0, atol=0)


@needs_extra
def test_the_library_is_used_only_where_it_adds_something(tmp_path):
    save_tiny_quantised(tmp_path / "gptq")
    save_tiny_quantised(tmp_path / "awq", method="awq")
    gptq, awq = Checkpoint("gptq", tmp_path / "gptq"), Checkpoint("awq", tmp_path / "awq")
    assert uses_gptq_extra(gptq, "cuda", "float16")
    assert not uses_gptq_extra(gptq, "cpu", "float32")
    assert not uses_gptq_extra(awq, "cuda", "float16")


@needs_extra
def test_a_text_model_that_is_wrapped_in_an_image_model_loads(tmp_path):
    model = save_wrapped_model(tmp_path, "gemma3", True, as_published)
    quantise_checkpoint(tmp_path, model.model.language_model.layers, "language_model.model.layers", bits=2)
    check_two_sessions(open_runner(tmp_path), model, 2e-4)


@needs_extra
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.01), ("bfloat16", 0.2)])
def test_weights_stay_quantised_where_memory_is_short(tmp_path, monkeypatch, caplog, precision, tolerance):
    model = save_tiny_quantised(tmp_path, desc_act=True, sym=False)
    leave_little_memory(monkeypatch)
    runner = open_runner(tmp_path, precision)
    assert (runner.name, runner._model.model.layers[0].mlp.up_proj.qweight.dtype) == ("packed", torch.int32)
    assert [record.message[:26] for record in caplog.records if record.levelno >= logging.WARNING] == [
        "The weights stay quantised"
    ]
    check_two_sessions(runner, model, tolerance)  # the kernel rounds the weights to float16


@needs_extra
def test_the_gpu_runner_keeps_the_models_own_layers(tmp_path, monkeypatch, caplog):
    gpu = pytest.importorskip("warmchat.runners.cuda.loading")
    save_tiny_quantised(tmp_path)
    leave_little_memory(monkeypatch)
    model = load_gptq(Checkpoint("tiny", tmp_path), DEVICE, "float32")
    expected = model(torch.tensor([probe_tokens(VOCABULARY, 8)], device=DEVICE)).logits[0]
    runner = gpu.PackedCudaRunner(model, DEVICE, "float32")
    runner.step_tokens = 8
    gpu.speed_up(runner, model.config, expected.detach().float().cpu().numpy(), ["graphs", "sampling"])
    assert (runner.parts["attention"], runner.parts["layers"]) == (True, False)
    assert "failed its check" not in caplog.text


@needs_extra
def test_a_scheme_that_the_library_lacks_is_a_start_up_error(tmp_path):
    save_tiny_quantised(tmp_path, group_size=8)
    with pytest.raises(StartupError, match=r"cannot load .*group.size"):
        open_runner(tmp_path)


@needs_extra
async def test_a_server_hides_the_librarys_chatter_and_reuses_its_cache(tmp_path):
    save_tiny_quantised(tmp_path / "model", desc_act=True, bits=2)
    with ServerProcess(tmp_path, "--model", tmp_path / "model", "--kv-memory", "16MB") as server:
        wire = await Wire.open(server)
        first, second = [await wire.turn(text, options={"temperature": 0}) for text in ("hello", "more")]
        await wire.socket.close()
    assert second["usage"]["cached_tokens"] >= first["usage"]["prompt_tokens"]
    assert not [
        word
        for word in ("GPT-QModel", "GIL", "Kernel:", "FutureWarning", "torchao", "pytree")
        if word in server.log.read_text()
    ]


def test_without_the_extra_the_error_names_it(tmp_path, monkeypatch):
    save_tiny_quantised(tmp_path, bits=2)
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    with pytest.raises(StartupError, match=r"gptq at 2 bits, which needs an extra: pip install 'warmchat\[gptq\]'"):
        open_runner(tmp_path)


def test_int8_is_refused_for_a_checkpoint_that_only_the_library_reads(tmp_path, monkeypatch):
    save_tiny_quantised(tmp_path, bits=2)
    monkeypatch.setattr("warmchat.models.weights.gptq._is_extra_installed", lambda: True)
    with pytest.raises(StartupError, match=r"--precision int8 .* GPTQ"):
        open_runner(tmp_path, "int8")
