"""A causal convolution of each channel by itself, whose last inputs are part of the recurrent state."""

import torch
from torch import Tensor

from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights


class Convolution:
    def __init__(self, taps: Tensor, bias: Tensor | None, states: StateLayout, *, has_silu: bool) -> None:
        """`taps` is `[tap, channel]`, with the current token's tap last."""
        self._taps = torch.cat([taps, torch.zeros_like(taps[:1]) if bias is None else bias[None]])
        self._state, self._has_silu = states.take(taps[1:].numel()), has_silu

    def __call__(
        self, step: StepContext, inputs: Tensor, input_gates: Tensor | None = None, output_gates: Tensor | None = None
    ) -> Tensor:
        return step.recurrence.convolve(
            self._state, inputs, self._taps, input_gates, output_gates, has_silu=self._has_silu
        )


def read_taps(weights: Weights, name: str, channels: int, taps: int, dilation: int = 1) -> tuple[Tensor, Tensor | None]:
    """A convolution's taps and bias. A dilated one gets taps of zero between its own."""
    stored = weights.vector(f"{name}.weight", channels * taps).view(channels, -1).T
    spread = stored.new_zeros(((taps - 1) * dilation + 1, channels))
    spread[::dilation] = stored
    return spread, weights.vector(f"{name}.bias", channels) if weights.has(f"{name}.bias") else None
