"""Which runner and precision to try for a model. It needs only the config, so it can come before a download."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from warmchat.errors import StartupError
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.spec.families import quirks_of
from warmchat.models.weights import fp8
from warmchat.runners.cpu.kernels.target import unsupported_reason
from warmchat.runners.cpu.support import fused_obstacle
from warmchat.runners.cuda.support import has_kernels, layers_obstacle

AS_STORED = "stored"  # the precision of a checkpoint whose weights the CPU kernels keep as they are
KERNEL_PRECISIONS = (AS_STORED, "int8", "int4")  # those of the CPU kernels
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
    has_int8_kv: bool = False  # only the fused CPU runner can

    @property
    def uses_cpu_kernels(self) -> bool:
        """For the whole step, or else for the matrices of transformers' own layers."""
        return self.precision in KERNEL_PRECISIONS

    @property
    def is_fused(self) -> bool:
        return self.uses_cpu_kernels and not self.obstacle

    @property
    def label(self) -> str:
        return str(self.checkpoint.quantisation) if self.precision == AS_STORED else self.precision

    def at(self, precision: str) -> "RunnerChoice":
        return replace(self, precision=precision)

    def with_int8_kv(self) -> "RunnerChoice":
        if self.is_fused:
            return replace(self, has_int8_kv=True)
        cause = (self.device == "cpu" and self.obstacle) or f"it would run on {self.device} in {self.precision}"
        raise StartupError(f"--kv-precision int8 needs {self.checkpoint.name} on the fused CPU runner, but {cause}")

    def fallback(self) -> "RunnerChoice":
        """What to try if this fails its check. After the fused runner comes its matmul alone, and then floats."""
        if self.is_fused:
            precisions = _kernel_precisions(self.checkpoint, is_fused=False)
            precision = self.precision if self.precision in precisions else precisions[0]
            return replace(self, precision=precision, alternatives=precisions, obstacle="it failed its check")
        return _on_floats(self.checkpoint, self.device, self.asked)


def best_choice(checkpoint: Checkpoint, device: str, precision: str, without: Collection[str] = ()) -> RunnerChoice:
    """The fastest runner that covers the model. `auto` gets its most accurate precision, whatever memory that takes."""
    if precision in KERNEL_PRECISIONS and device != "cpu":
        raise StartupError(
            f"--precision {precision} runs on the CPU only: add --device cpu, or choose another precision"
        )
    choice = _on_floats(checkpoint, device, precision)
    obstacle = "it is an encoder-decoder model" if checkpoint.config.is_encoder_decoder else None
    if has_kernels(device):
        obstacle = obstacle or layers_obstacle(checkpoint, without)
        return replace(choice, has_fused_layers=not obstacle, obstacle=obstacle)
    if device != "cpu":
        return choice
    if obstacle := obstacle or unsupported_reason():
        if precision in KERNEL_PRECISIONS:
            raise StartupError(f"--precision {precision} cannot run {checkpoint.name}: {obstacle}")
        return replace(choice, obstacle=obstacle)
    choice = replace(choice, obstacle=fused_obstacle(checkpoint.config))
    quantised = _kernel_precisions(checkpoint, is_fused=not choice.obstacle)
    if precision == "auto" or precision in KERNEL_PRECISIONS:
        return replace(choice, precision=precision if precision in quantised else quantised[0], alternatives=quantised)
    return replace(choice, alternatives=[*quantised, *choice.alternatives])


def _on_floats(checkpoint: Checkpoint, device: str, precision: str) -> RunnerChoice:
    default = _float_precision(checkpoint, device)
    smallest = "bfloat16" if device == "cpu" else default
    return RunnerChoice(checkpoint, default if precision == "auto" else precision, device, precision, [smallest])


def _float_precision(checkpoint: Checkpoint, device: str) -> str:
    if device.startswith("cuda") and torch.cuda.get_device_capability(device) >= (8, 0):
        return "bfloat16"
    config = checkpoint.config
    overflows_float16 = config.is_encoder_decoder or quirks_of(config.model_type).overflows_float16
    return "float32" if device == "cpu" or overflows_float16 else "float16"


def _kernel_precisions(checkpoint: Checkpoint, *, is_fused: bool) -> list[str]:
    """The most accurate first. Weights that are already quantised are never quantised again."""
    if checkpoint.quantisation not in (None, *FLOAT_FILES):
        return [AS_STORED]
    keeps_floats = is_fused and checkpoint.quantisation not in (None, fp8.LABEL)
    return [AS_STORED, "int8", "int4"] if keeps_floats else ["int8", "int4"]
