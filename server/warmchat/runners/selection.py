"""Picks the fastest runner that gets a model right on this machine."""

import gc
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.memory_check import (
    AS_STORED,
    FLOAT_FILES,
    FUSED_PRECISIONS,
    LoadPlan,
    check_fit,
    comfortable_precision,
)
from warmchat.models.progress import Progress
from warmchat.models.weights import fp8
from warmchat.runners.cpu.loading import load_fused_runner
from warmchat.runners.cpu.support import fused_obstacle
from warmchat.runners.cuda.checks import warn_of_failure
from warmchat.runners.cuda.support import has_kernels, layers_obstacle
from warmchat.runners.hf.loading import load_torch_runner
from warmchat.runners.hf.torch_model import device_errors
from warmchat.runners.interface import DeviceLost, OutOfMemory, Runner

log = logging.getLogger(__name__)

MAX_THREADS = 16  # decoding is bound by memory bandwidth long before this
FLOAT_FALLBACK = "Running in float32, as the fused runner cannot be used: %s"


def default_threads() -> int:
    """The physical cores that this process may use."""
    limits = [psutil.cpu_count(logical=False) or 1, MAX_THREADS]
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
    if device.startswith("cuda"):
        try:
            torch.cuda.init()  # devices are counted even if their driver is too old for this torch
        except RuntimeError as error:
            raise StartupError(f"--device {device}: {first_line(error)}") from None
    return device


def _float_precision(config: Any, device: str) -> str:
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0):
        return "bfloat16"
    overflows_float16 = config.is_encoder_decoder or config.model_type == "gemma3_text"  # T5 is an encoder-decoder
    return "float32" if device == "cpu" or overflows_float16 else "float16"


def _needs_transformers(checkpoint: Checkpoint) -> str | None:
    """Why the fused runner is not even a candidate for this kind of checkpoint, if it is not."""
    return "it is an encoder-decoder model" if checkpoint.config.is_encoder_decoder else None


def _float_plan(checkpoint: Checkpoint, device: str, precision: str) -> LoadPlan:
    """The plan for a runner on transformers' model code."""
    default = _float_precision(checkpoint.config, device)
    smallest = "bfloat16" if device == "cpu" else default
    return LoadPlan(checkpoint, default if precision == "auto" else precision, alternatives=[smallest])


def _fused_precisions(checkpoint: Checkpoint) -> list[str]:
    """The most accurate first. Weights that are already quantised are never quantised again."""
    if checkpoint.quantisation in (None, fp8.LABEL):
        return ["int8", "int4"]
    return [AS_STORED, "int8", "int4"] if checkpoint.quantisation in FLOAT_FILES else [AS_STORED]


def _fused_plan(checkpoint: Checkpoint, precision: str, budget: int | None) -> LoadPlan:
    precisions = _fused_precisions(checkpoint)
    chosen = precision if precision in precisions else comfortable_precision(checkpoint, precisions, budget)
    return LoadPlan(checkpoint, chosen, alternatives=precisions)


def _explain_choice(plan: LoadPlan, asked: str) -> None:
    name, best = plan.checkpoint.name, LoadPlan(plan.checkpoint, plan.alternatives[0])
    if asked not in ("auto", plan.precision):
        log.warning("%s is already quantised, so it runs as %s and not as %s", name, plan.label, asked)
    elif asked == "auto" and plan.precision != best.precision:
        log.warning("Running %s at %s, as %s would leave too little memory free", name, plan.label, best.label)


def plan_load(
    checkpoint: Checkpoint, device: str, precision: str, without: Collection[str], budget: int | None = None
) -> LoadPlan:
    """The precision that a model will be tried in first. It needs only the config, so it can precede a download.

    With a `budget` it does not depend on the free memory, and so not on which other models are loaded.
    """
    if precision in FUSED_PRECISIONS and device != "cpu":
        raise StartupError(
            f"--precision {precision} runs on the CPU only: add --device cpu, or choose another precision"
        )
    obstacle = _needs_transformers(checkpoint)  # on any device, this refuses an unsupported quantisation
    plan = _float_plan(checkpoint, device, precision)
    if has_kernels(device):
        return replace(plan, has_fused_layers=not (obstacle or layers_obstacle(checkpoint, without)))
    if device != "cpu":
        return plan
    if obstacle := obstacle or fused_obstacle(checkpoint.config):
        if precision in FUSED_PRECISIONS:
            raise StartupError(f"--precision {precision} cannot run {checkpoint.name}: {obstacle}")
        return plan
    if precision == "auto" or precision in FUSED_PRECISIONS:
        return _fused_plan(checkpoint, precision, budget)
    return LoadPlan(checkpoint, precision, alternatives=[*_fused_precisions(checkpoint), *plan.alternatives])


def choose_runner(
    checkpoint: Checkpoint,
    *,
    device: str,
    precision: str,
    threads: int | None,
    cache_dir: Path,
    progress: Progress,
    without: Collection[str] = (),
    must_fit: bool = True,
    budget: int | None = None,
) -> Runner:
    """Load the checkpoint on the first runner that covers it, fits in memory and passes its start-up check."""
    device, threads = resolve_device(device), threads or default_threads()
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention builds a new plan for every sequence length
    plan = plan_load(checkpoint, device, precision, without, budget)
    if must_fit:
        check_fit([plan], device)
    if plan.is_fused:
        _explain_choice(plan, precision)
        try:
            with device_errors(device):
                return load_fused_runner(plan, threads, cache_dir, progress)
        except (MemoryError, OutOfMemory):
            problem = f"an allocation failed at {plan.label}"
            raise StartupError(f"{checkpoint.name} does not fit in memory: {problem}") from None
        except (Unsuitable, OSError, RuntimeError, ValueError) as error:  # the last two are transformers' and torch's
            if precision != "auto":
                problem = first_line(error)
                raise StartupError(f"--precision {precision} cannot run {checkpoint.name}: {problem}") from error
            log.warning(FLOAT_FALLBACK, first_line(error))
        gc.collect()  # the failed runner's weights must not count against the next one
        plan = _float_plan(checkpoint, device, precision)
        if must_fit:
            check_fit([plan], device)
    elif device == "cpu" and precision == "auto" and not _needs_transformers(checkpoint):
        log.warning(FLOAT_FALLBACK, fused_obstacle(checkpoint.config))
    elif plan.has_fused_layers:
        if runner := _try_fused_layers(plan, device, without, progress):
            return runner
        gc.collect()
        torch.cuda.empty_cache()
        if must_fit:
            check_fit([replace(plan, has_fused_layers=False)], device)
    elif has_kernels(device):
        reason = _needs_transformers(checkpoint) or layers_obstacle(checkpoint, without)
        log.info("Running the model's own layers: %s", reason)
    elif device.startswith("cuda"):
        log.warning("Running the reference path, as Triton is not installed")
    with startup_errors(checkpoint.name, device):
        return load_torch_runner(checkpoint, device, plan.precision, without, progress)


def _try_fused_layers(plan: LoadPlan, device: str, without: Collection[str], progress: Progress) -> Runner | None:
    try:
        with startup_errors(plan.checkpoint.name, device):
            from warmchat.runners.cuda.loading import load_fused_cuda_runner

            return load_fused_cuda_runner(plan.checkpoint, device, plan.precision, without, progress)
    except StartupError:
        raise
    except Exception as error:  # a driver, compiler or kernel can fail in any way
        warn_of_failure("layers", error)
        return None


@contextmanager
def startup_errors(name: str, device: str) -> Iterator[None]:
    """Report a device that runs out of memory, or fails, while the model `name` is being made ready."""
    try:
        with device_errors(device):
            yield
    except OutOfMemory as error:
        raise StartupError(f"{name} does not fit in the memory of {device}: {error}") from None
    except DeviceLost as error:
        raise StartupError(f"{device} failed, and --without may leave off the part at fault: {error}") from None
