"""Loading on CUDA: each part is checked, and one that fails is left off."""

import pytest
import torch

from tests.support.device import DEVICE, require_triton

require_triton()

from tests.support.cuda_runners import check, random_tokens, save_small_model
from tests.support.engines import Driver
from tests.support.models import open_runner
from tests.support.prequantised import save_tiny_quantised
from warmchat.errors import StartupError
from warmchat.runners import choice, miniature_probe
from warmchat.runners.cuda import checks, graphs, sampler
from warmchat.runners.cuda.fused import attention, feed_forward
from warmchat.runners.cuda.ops.attention import KernelAttention
from warmchat.runners.cuda.runner import CudaRunner
from warmchat.runners.hf import loading
from warmchat.runners.hf.paged_attention import AttentionParams

needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="there is no CUDA device")


@pytest.fixture(autouse=True)
def kernels_on_any_device(monkeypatch):
    if DEVICE == "cpu":
        for module in (choice, loading):
            monkeypatch.setattr(module, "has_kernels", lambda _: True)
        monkeypatch.setattr(checks, "LONGEST", 4)  # or the interpreter would take minutes
        monkeypatch.setattr(miniature_probe, "MINIATURE_LENGTH", 15)
        monkeypatch.setattr(CudaRunner, "warm_up", lambda self: None)


def fail(*_, **__):
    raise RuntimeError("no such kernel")


def run_out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def parts_off(runner):
    return {part for part, on in runner.parts.items() if not on}


FAULTS = {
    "none": (None, set()),
    "a kernel does not compile": ((KernelAttention, "attend", fail), {"attention", "layers", "graphs"}),
    "a layer is wrong": ((feed_forward.Mlp, "__call__", lambda self, step, inputs: inputs), {"layers"}),
    "a window is ignored": ((attention, "AttentionParams", lambda scale, *_: AttentionParams(scale)), {"layers"}),
    "a capture fails": ((graphs.Graphs, "capture", fail), {"graphs"}),
    "a replay does nothing": ((graphs.Graphs, "capture", lambda self, work: work() or (lambda: None)), {"graphs"}),
    "sampling is wrong": ((sampler, "_tokens", lambda logits, *_: logits.min(1, keepdim=True)[::-1]), {"sampling"}),
    "penalties are lost": ((sampler, "apply_edits", lambda logits, _: logits), {"sampling"}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_part_that_fails_or_disagrees_is_switched_off_with_a_warning(tmp_path, monkeypatch, caplog, fault):
    patch, broken = FAULTS[fault]
    if patch:
        monkeypatch.setattr(*patch)
    model = save_small_model(tmp_path, "mistral", sliding_window=1000, num_hidden_layers=1)
    runner = open_runner(tmp_path, "float32", device=DEVICE)
    assert parts_off(runner) == broken
    assert ("failed its check" in caplog.text or "could not be captured" in caplog.text) == bool(broken)
    check(model, [5, 6], Driver(runner).run([5, 6], 2, logprobs=5))


def test_running_out_of_memory_while_loading_is_reported_as_such(tmp_path, monkeypatch):
    save_small_model(tmp_path, "llama")
    monkeypatch.setattr(feed_forward.Mlp, "__init__", run_out_of_memory)
    with pytest.raises(StartupError, match=f"does not fit in the memory of {DEVICE}: CUDA out of memory"):
        open_runner(tmp_path, "float32", device=DEVICE)


@needs_cuda
@pytest.mark.parametrize(
    ("architecture", "precision"),
    [(name, "bfloat16") for name in ("llama", "gemma2", "gpt2", "gpt_oss", "lfm2", "qwen3_5_moe_text", "nemotron_h")]
    + [(name, "bfloat16") for name in ("glm4_moe_lite", "qwen4_moe_text", "lfm3", "muse_glimmer_text")]
    + [("qwen3", "float16"), ("gpt2", "float32")],
)
def test_on_cuda_every_part_that_applies_passes_its_check(tmp_path, architecture, precision):
    save_small_model(tmp_path, architecture)
    runner = open_runner(tmp_path, precision, device="cuda")
    assert parts_off(runner) == ({"layers"} if architecture == "gpt2" else set())
    assert Driver(runner, states=16).run(random_tokens(600), 5).reason == "length"


@needs_cuda
def test_on_cuda_a_gptq_checkpoint_gets_every_part(tmp_path):
    model = save_tiny_quantised(tmp_path, desc_act=True, sym=False)
    runner = open_runner(tmp_path, "float16", device="cuda")
    assert not parts_off(runner)
    check(model, [5, 6], Driver(runner).run([5, 6], 4, logprobs=5), tolerance=0.03)
