"""Under `--device auto`, a model that does not fit the GPU runs on the CPU. The GPU here is only its figures."""

import pytest
import torch

from tests.support.loading import load, set_free_memory
from tests.support.wire import Wire
from warmchat.commands.models import describe_model
from warmchat.errors import StartupError
from warmchat.runners import selection
from warmchat.serve import _banner
from warmchat.settings import Settings


@pytest.fixture
def card(monkeypatch):
    """Its free bytes."""
    free = [100_000]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free[0], free[0]))
    return free


@pytest.mark.parametrize("flags", [{}, {"allow_model": ["other/model"]}], ids=["alone", "in a budget"])
async def test_the_server_answers_from_the_cpu_and_says_why(card, start_tiny, caplog, flags):
    server = await start_tiny(device="auto", **flags)
    assert (await (await Wire.open(server)).turn("Hi", max_tokens=2))["usage"]["completion_tokens"]
    banner = _banner(server.backend, "")
    assert banner["device"] == "cpu" and "does not fit on cuda: it needs" in banner["GPU"]
    assert caplog.text.count("Running on the CPU, which is slower") == 1 and not server.backend.first_model.memory


def test_so_does_a_model_that_runs_out_of_memory_as_it_loads(card, tiny_llama, tmp_path, monkeypatch):
    def load_torch_runner(checkpoint, device, *others):
        if device == "cuda":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(checkpoint, device, *others)

    card[0], real = 1 << 30, selection.load_torch_runner
    monkeypatch.setattr(selection, "load_torch_runner", load_torch_runner)
    monkeypatch.setattr("warmchat.runners.hf.torch_model._wait_for", lambda _: None)
    model = load(tiny_llama[0], tmp_path, device="auto", without=["layers"])
    assert model.runner.device == "cpu" and "CUDA out of memory" in model.notes["GPU"]


def test_a_device_that_was_asked_for_is_refused_with_the_cause(card, tiny_llama, tmp_path):
    with pytest.raises(StartupError, match=r"does not fit on cuda: it needs .* is free; "):
        load(tiny_llama[0], tmp_path, device="cuda")


async def test_model_memory_is_not_evaded(card, start_tiny):
    with pytest.raises(StartupError, match=r"does not fit on cuda: .*\(--model-memory\)"):
        await start_tiny(device="auto", model_memory=100_000)


def test_a_model_that_fits_neither_is_refused_with_both_causes(card, tiny_llama, tmp_path, monkeypatch):
    set_free_memory(monkeypatch, 100_000)
    with pytest.raises(StartupError, match=r"does not fit on cuda: .*On the CPU, .* does not fit in memory"):
        load(tiny_llama[0], tmp_path, device="auto")


def test_the_models_command_foresees_it(card, tiny_llama, capsys):
    describe_model(Settings(model=str(tiny_llama[0])))
    report = capsys.readouterr().out
    assert "cpu, as it does not fit on cuda" in report and "yes, in the" in report
