"""Picks the fastest runner that gets a model right on this machine."""

import logging
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from transformers import AutoModelForSeq2SeqLM

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint, Progress
from warmchat.models.gptq import is_gptq, load_gptq
from warmchat.models.pretrained import load_pretrained
from warmchat.runners.cpu.packed_weights import load_packed
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.cuda.part_checks import switch_on_parts
from warmchat.runners.hf.internals import long_rope_limit
from warmchat.runners.hf.packed import PackedRunner, packing_obstacle
from warmchat.runners.hf.seq2seq import Seq2SeqRunner, cold_decoder_logits
from warmchat.runners.hf.stock import StockRunner
from warmchat.runners.hf.torch_model import cold_logits, device_errors, load_model
from warmchat.runners.interface import Accelerated, DeviceLost, OutOfMemory, Runner
from warmchat.runners.probe import PROBE_LENGTH, probe, probe_tokens

log = logging.getLogger(__name__)

MOST_THREADS = 16  # decoding is bound by memory long before this


def default_threads() -> int:
    """The physical cores that this process may use."""
    limits = [psutil.cpu_count(logical=False) or 1, MOST_THREADS]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no control group, or no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def resolve_device(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "mps" and not torch.backends.mps.is_available():
        raise StartupError(f"--device mps: torch {torch.__version__} sees no Apple GPU")
    if device.startswith("cuda") and (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise StartupError(
            f"--device {device}: torch {torch.__version__} sees {torch.cuda.device_count()} CUDA devices"
        )
    return device


def free_memory(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else psutil.virtual_memory().available


@contextmanager
def _closed_on_failure(runner: Runner) -> Iterator[None]:
    try:
        yield
    except Exception:
        runner.close()
        raise


def _fused(checkpoint: Checkpoint, context: int, threads: int, cache_dir: Path, progress: Progress) -> Runner:
    packed = load_packed(checkpoint, cache_dir, progress)
    progress("Preparing kernels", 0, 0)
    runner = FusedRunner(packed, max(context, PROBE_LENGTH), threads)
    with _closed_on_failure(runner):
        probe(runner, packed.small["probe_logits"])
    return runner


def _stock(model: Any, device: str, precision: str, expected: NDArray[np.float32]) -> Runner:
    for token_by_token in (False, True):
        try:
            runner = StockRunner(model, device, precision, token_by_token=token_by_token)
            probe(runner, expected, runner.state_bytes)
        except Exception as error:
            failure = error
        else:
            return runner
    raise StartupError(f"no runner can keep a cache for this model: {first_line(failure)}") from failure


def _encoder_decoder(checkpoint: Checkpoint, device: str, precision: str) -> Runner:
    model = load_pretrained(AutoModelForSeq2SeqLM, checkpoint, device, precision)
    try:
        runner = Seq2SeqRunner(model, device, precision)
        target = probe_tokens(runner.vocabulary, PROBE_LENGTH)
        source = target[::-1]
        probe(runner, cold_decoder_logits(model, source, target), lead=[*source, runner.vocabulary])
    except Exception as error:  # an architecture can fail in any way on inputs that it was not written for
        raise StartupError(f"cannot run {checkpoint.name} in {precision}: {first_line(error)}") from error
    return runner


def packed_runner(model: Any, device: str, precision: str) -> PackedRunner:
    """One that can take fast parts, where Triton can run."""
    if device.startswith("cuda"):
        try:
            from warmchat.runners.cuda.runner import CudaRunner
        except ImportError as error:
            log.warning("Running the reference path, as Triton cannot be used: %s", first_line(error))
        else:
            return CudaRunner(model, device, precision)
    return PackedRunner(model, device, precision)


def _on_torch(
    checkpoint: Checkpoint, device: str, precision: str, without: Collection[str], progress: Progress
) -> Runner:
    progress("Loading weights", 0, 0)
    if checkpoint.config.is_encoder_decoder:
        return _encoder_decoder(checkpoint, device, precision)
    model = (load_gptq if is_gptq(checkpoint) else load_model)(checkpoint, device, precision)
    length = min(PROBE_LENGTH, checkpoint.context or PROBE_LENGTH, long_rope_limit(model.config) or PROBE_LENGTH)
    expected = cold_logits(model, probe_tokens(model.config.get_text_config().vocab_size, length))
    if obstacle := packing_obstacle(model.config):
        log.info("Not using the packed runner: %s", obstacle)
        return _stock(model, device, precision, expected)
    try:
        runner = packed_runner(model, device, precision)
        with _closed_on_failure(runner):
            probe(runner, expected)
    except Exception as error:  # an architecture can fail in any way under an attention that it was not written for
        log.warning("The packed runner failed its check, so the stock runner is used: %s", first_line(error))
        return _stock(model, device, precision, expected)
    if isinstance(runner, Accelerated):
        progress("Preparing kernels", 0, 0)
        switch_on_parts(runner, model.config, checkpoint.context or sys.maxsize, without)
    return runner


def _float_precision(config: Any, device: str) -> str:
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0):
        return "bfloat16"
    return "float32" if device == "cpu" or config.is_encoder_decoder else "float16"  # in which T5 overflows


def choose_runner(
    checkpoint: Checkpoint,
    *,
    device: str,
    precision: str,
    context: int,
    threads: int | None,
    cache_dir: Path,
    progress: Progress,
    without: Collection[str] = (),
) -> Runner:
    device, threads = resolve_device(device), threads or default_threads()
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans afresh for every length of history
    if precision == "int8" and device != "cpu":
        raise StartupError("--precision int8 runs on the CPU only: add --device cpu, or choose another precision")
    config = checkpoint.config
    kind = (
        "a GPTQ checkpoint" if is_gptq(checkpoint) else "an encoder-decoder model" if config.is_encoder_decoder else ""
    )
    if kind and precision == "int8":
        raise StartupError(f"--precision int8 cannot run {checkpoint.name}: it is {kind}")
    if device == "cpu" and precision in ("auto", "int8") and not kind:
        try:
            return _fused(checkpoint, context, threads, cache_dir, progress)
        except (Unsuitable, OSError) as error:
            if precision == "int8":
                raise StartupError(f"--precision int8 cannot run {checkpoint.name}: {error}") from error
            log.warning("Running in float32, as the fused int8 runner cannot be used: %s", error)
    if precision == "auto":
        precision = _float_precision(config, device)
    try:
        with device_errors(device):
            return _on_torch(checkpoint, device, precision, without, progress)
    except OutOfMemory as error:
        raise StartupError(f"{checkpoint.name} does not fit in the memory of {device}: {error}") from None
    except DeviceLost as error:
        raise StartupError(f"{device} failed, and --without may leave off the part at fault: {error}") from None
