"""How many replies and tokens share a step, and what is left for the KV cache."""

import pytest
import torch

from tests.support.loading import load
from tests.support.models import save_tiny_model
from tests.support.scripted import ScriptedRunner
from warmchat.errors import StartupError
from warmchat.runners.interface import Accelerated
from warmchat.serving.load import assembly, kv_memory
from warmchat.serving.load.profiling import BatchSizes, batch_sizes
from warmchat.settings import Settings


@pytest.mark.parametrize(
    ("step_ms", "token_ms", "expected"),
    [(6, 0.025, BatchSizes(960, 512)), (40, 0.3, BatchSizes(256, 128)), (100, 9, BatchSizes(64, 64))],
)
def test_a_faster_device_gets_larger_batches(step_ms, token_ms, expected):
    assert batch_sizes(step_ms / 1000, token_ms / 1000 * 1.001) == expected


def test_flags_set_the_sizes_and_a_step_that_the_runner_cannot_take_is_refused(tmp_path):
    save_tiny_model(tmp_path, "llama")
    model = load(tmp_path, tmp_path / "cache", max_running=3, step_tokens=48, prefill_chunk=5)
    assert (model.max_running, model.runner.step_tokens, model.runner.shared_step_tokens) == (3, 48, 5)
    with pytest.raises(StartupError, match="--step-tokens 999: the packed runner takes at most 256 on cpu"):
        load(tmp_path, tmp_path / "cache", step_tokens=999)


class Rehearsing(ScriptedRunner, Accelerated):
    """Its largest step takes a tenth of the device's memory, and keeps it."""

    device, switch, upload_logits, can_overlap = "cuda", None, None, False

    def __init__(self, free):
        super().__init__()
        self.parts, self._free = {"attention": True}, free

    def warm_up(self):
        self._free[0] -= 1 << 20


def test_the_caches_get_what_is_free_once_a_model_and_its_draft_have_both_rehearsed(monkeypatch):
    free = [10 << 20]
    monkeypatch.setattr(kv_memory, "free_memory", lambda _: free[0])
    runners = [Rehearsing(free), Rehearsing(free)]
    caches, _ = kv_memory.open_caches(runners, Settings(), 100)
    assert sum(cache.capacity for cache in caches) * runners[0].token_bytes == pytest.approx(0.9 * (8 << 20), rel=0.01)


def test_running_out_of_memory_while_warming_up_is_one_line(tmp_path, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    save_tiny_model(tmp_path, "llama")
    monkeypatch.setattr(assembly, "profile_steps", run_out)
    with pytest.raises(StartupError, match="does not fit in the memory of cpu: CUDA out of memory"):
        load(tmp_path, tmp_path / "cache", draft_model=str(tmp_path))
