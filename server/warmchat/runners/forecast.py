"""Which runner a model will get and why, from its config alone. A check on the real weights can still overrule it."""

from dataclasses import dataclass

from warmchat.runners.choice import RunnerChoice
from warmchat.runners.cuda.toolchain import triton_obstacle
from warmchat.runners.hf.loading import stock_reason


@dataclass(frozen=True)
class Forecast:
    runner: str  # its name, as the banner gives it
    reasons: list[str]  # why it gets none of the faster ones


def forecast(choice: RunnerChoice) -> Forecast:
    if choice.is_fused or choice.has_fused_layers:
        return Forecast("fused" if choice.is_fused else "packed", [])
    reasons = [choice.obstacle or _why_floats(choice)]
    if choice.checkpoint.config.is_encoder_decoder:
        return Forecast("stock", reasons)
    if reason := stock_reason(choice.checkpoint.config):
        return Forecast("stock", [*reasons, f"it runs one sequence at a time, as {reason}"])
    return Forecast("packed", reasons)


def _why_floats(choice: RunnerChoice) -> str:
    if choice.device == "cpu":
        return f"the fused runner has no --precision {choice.precision}"
    return (choice.device.startswith("cuda") and triton_obstacle()) or f"there are no kernels for {choice.device}"
