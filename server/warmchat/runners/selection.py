"""Loads a model on the runner that was chosen for it, or on a slower one if that fails its start-up check."""

import gc
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from warmchat.errors import DoesNotFit, StartupError, Unsuitable, first_line
from warmchat.models.progress import Progress
from warmchat.runners.choice import RunnerChoice
from warmchat.runners.cpu.loading import load_fused_runner
from warmchat.runners.cuda.checks import warn_of_failure
from warmchat.runners.cuda.toolchain import keep_torch_off_triton, triton_obstacle
from warmchat.runners.hf.loading import load_quantised_runner, load_torch_runner
from warmchat.runners.hf.torch_model import device_errors
from warmchat.runners.interface import DeviceLost, OutOfMemory, Runner
from warmchat.runners.threads import default_threads

log = logging.getLogger(__name__)

OWN_LAYERS = "Running transformers' own layers, which is slower, as the fused runner cannot be used: %s"
FLOAT_FALLBACK = "Running in float32, as the CPU kernels cannot be used: %s"


def resolve_device(device: str) -> str:
    """The device that `--device` stands for, made ready for use."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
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
        if triton_obstacle():
            keep_torch_off_triton()
    return device


def select_runner(
    choice: RunnerChoice,
    *,
    threads: int | None,
    cache_dir: Path,
    progress: Progress,
    without: Collection[str] = (),
    before_load: Callable[[RunnerChoice], None] = lambda _: None,
) -> Runner:
    """`before_load` is called with the choice, and again with each fallback that is needed. It may raise."""
    checkpoint, device, threads = choice.checkpoint, choice.device, threads or default_threads()
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention builds a new plan for every sequence length
    before_load(choice)
    _explain(choice)
    while choice.uses_cpu_kernels or choice.has_fused_layers:
        if choice.uses_cpu_kernels:
            runner = _try_cpu_kernels(choice, threads, cache_dir, progress)
        else:
            runner = _try_fused_layers(choice, without, progress)
        if runner:
            return runner
        gc.collect()  # the failed runner's weights must not count against the next one
        torch.cuda.empty_cache()
        before_load(choice := choice.fallback())
    with startup_errors(checkpoint.name, device):
        return load_torch_runner(checkpoint, device, choice.precision, without, progress)


def _explain(choice: RunnerChoice) -> None:
    """Log why the model does not run as the user would expect, if it does not."""
    name, asked = choice.checkpoint.name, choice.asked
    if choice.uses_cpu_kernels:
        if choice.obstacle:
            log.warning(OWN_LAYERS, choice.obstacle)
        best = choice.at(choice.alternatives[0])
        if asked not in ("auto", choice.precision):
            log.warning("%s is already quantised, so it runs as %s and not as %s", name, choice.label, asked)
        elif asked == "auto" and choice.precision != best.precision:
            log.warning("Running %s at %s, as %s would leave too little memory free", name, choice.label, best.label)
    elif choice.device == "cpu":
        if asked == "auto" and not choice.checkpoint.config.is_encoder_decoder:
            log.warning(FLOAT_FALLBACK, choice.obstacle)
    elif choice.obstacle:
        log.info("Running the model's own layers: %s", choice.obstacle)
    elif choice.device.startswith("cuda") and (obstacle := triton_obstacle()):
        log.warning("Running plain torch, which is slower, as %s", obstacle)


def _try_cpu_kernels(choice: RunnerChoice, threads: int, cache_dir: Path, progress: Progress) -> Runner | None:
    name = choice.checkpoint.name
    try:
        with device_errors(choice.device):
            if choice.is_fused:
                return load_fused_runner(choice, threads, cache_dir, progress)
            return load_quantised_runner(choice, threads, progress)
    except (MemoryError, OutOfMemory):
        raise StartupError(f"{name} does not fit in memory: an allocation failed at {choice.label}") from None
    except (Unsuitable, OSError, RuntimeError, ValueError) as error:  # the last two are transformers' and torch's
        if choice.has_int8_kv:
            raise StartupError(f"--kv-precision int8 cannot run {name}: {first_line(error)}") from error
        if choice.asked != "auto":
            raise StartupError(f"--precision {choice.asked} cannot run {name}: {first_line(error)}") from error
        log.warning(OWN_LAYERS if choice.is_fused else FLOAT_FALLBACK, first_line(error))
        return None


def _try_fused_layers(choice: RunnerChoice, without: Collection[str], progress: Progress) -> Runner | None:
    try:
        with startup_errors(choice.checkpoint.name, choice.device):
            from warmchat.runners.cuda.loading import load_fused_cuda_runner

            return load_fused_cuda_runner(choice.checkpoint, choice.device, choice.precision, without, progress)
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
        raise DoesNotFit(device, f"{name} does not fit in the memory of {device}: {error}") from None
    except DeviceLost as error:
        raise StartupError(f"{device} failed, and --without may leave off the part at fault: {error}") from None
