"""Which runner and precision to try for a model. It needs only the config, so it can come before a download."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.families import quirks_of
from warmchat.models.weights import fp8
from warmchat.runners.cpu.support import fused_obstacle
from warmchat.runners.cuda.support import has_kernels, layers_obstacle

AS_STORED = "stored"  # the precision of a checkpoint whose weights the fused runner keeps as they are
FUSED_PRECISIONS = (AS_STORED, "int8", "int4")
FLOAT_FILES = ("F32", "F16", "BF16", fp8.LABEL)  # values of `Checkpoint.quantisation` whose weights are read as floats


@dataclass(frozen=True)
class RunnerChoice:
    checkpoint: Checkpoint
    precision: str
    device: str = "cpu"
    asked: str = "auto"  # the value of --precision
    alternatives: Sequence[str] = ()  # the precisions that could run it on this device, the best first
    has_fused_layers: bool = False  # on CUDA: the weights go there one by one, and quantised ones stay so
    obstacle: str | None = None  # why it cannot have the fused runner, or on CUDA the fused layers

    @property
    def is_fused(self) -> bool:
        return self.precision in FUSED_PRECISIONS

    @property
    def label(self) -> str:
        return str(self.checkpoint.quantisation) if self.precision == AS_STORED else self.precision

    def at(self, precision: str) -> "RunnerChoice":
        return replace(self, precision=precision)

    def fallback(self) -> "RunnerChoice":
        """What to try if the fused runner or the fused layers fail their check."""
        return _on_transformers(self.checkpoint, self.device, self.asked)


def best_choice(checkpoint: Checkpoint, device: str, precision: str, without: Collection[str] = ()) -> RunnerChoice:
    """The fastest runner that covers the model. `auto` gets its most accurate precision, whatever memory that takes."""
    if precision in FUSED_PRECISIONS and device != "cpu":
        raise StartupError(
            f"--precision {precision} runs on the CPU only: add --device cpu, or choose another precision"
        )
    choice = _on_transformers(checkpoint, device, precision)
    obstacle = "it is an encoder-decoder model" if checkpoint.config.is_encoder_decoder else None
    if has_kernels(device):
        obstacle = obstacle or layers_obstacle(checkpoint, without)
        return replace(choice, has_fused_layers=not obstacle, obstacle=obstacle)
    if device != "cpu":
        return choice
    if obstacle := obstacle or fused_obstacle(checkpoint.config):
        if precision in FUSED_PRECISIONS:
            raise StartupError(f"--precision {precision} cannot run {checkpoint.name}: {obstacle}")
        return replace(choice, obstacle=obstacle)
    fused = _fused_precisions(checkpoint)
    if precision == "auto" or precision in FUSED_PRECISIONS:
        return replace(choice, precision=precision if precision in fused else fused[0], alternatives=fused)
    return replace(choice, alternatives=[*fused, *choice.alternatives])


def _on_transformers(checkpoint: Checkpoint, device: str, precision: str) -> RunnerChoice:
    default = _float_precision(checkpoint, device)
    smallest = "bfloat16" if device == "cpu" else default
    return RunnerChoice(checkpoint, default if precision == "auto" else precision, device, precision, [smallest])


def _float_precision(checkpoint: Checkpoint, device: str) -> str:
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0):
        return "bfloat16"
    config = checkpoint.config
    overflows_float16 = config.is_encoder_decoder or quirks_of(config.model_type).overflows_float16
    return "float32" if device == "cpu" or overflows_float16 else "float16"


def _fused_precisions(checkpoint: Checkpoint) -> list[str]:
    """The most accurate first. Weights that are already quantised are never quantised again."""
    if checkpoint.quantisation in (None, fp8.LABEL):
        return ["int8", "int4"]
    return [AS_STORED, "int8", "int4"] if checkpoint.quantisation in FLOAT_FILES else [AS_STORED]
