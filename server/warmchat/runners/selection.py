"""Picks the fastest runner that gets a model right on this machine."""

import logging
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from warmchat.errors import StartupError, Unsuitable
from warmchat.models.checkpoint import Checkpoint, Progress
from warmchat.models.gptq import is_gptq
from warmchat.runners.cpu.loading import load_fused_runner
from warmchat.runners.hf.loading import load_torch_runner
from warmchat.runners.hf.torch_model import device_errors
from warmchat.runners.interface import DeviceLost, OutOfMemory, Runner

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
            return load_fused_runner(checkpoint, threads, cache_dir, progress)
        except (Unsuitable, OSError) as error:
            if precision == "int8":
                raise StartupError(f"--precision int8 cannot run {checkpoint.name}: {error}") from error
            log.warning("Running in float32, as the fused int8 runner cannot be used: %s", error)
    if precision == "auto":
        precision = _float_precision(config, device)
    try:
        with device_errors(device):
            return load_torch_runner(checkpoint, device, precision, without, progress)
    except OutOfMemory as error:
        raise StartupError(f"{checkpoint.name} does not fit in the memory of {device}: {error}") from None
    except DeviceLost as error:
        raise StartupError(f"{device} failed, and --without may leave off the part at fault: {error}") from None
