"""A layer's recurrent mixer, from its input to its output projection."""

import torch
from torch import Tensor

from warmchat.models.spec.recurrent import DeltaNetSpec, MambaSpec, RecurrentSpec, ShortConvSpec
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.recurrent import gated_norm


def state_floats(mixer: RecurrentSpec) -> int:
    """The convolution's last inputs, and then the matrix of each head."""
    matrices = 0 if isinstance(mixer, ShortConvSpec) else mixer.key_size * mixer.width
    return _convolution_floats(mixer) + matrices


def _convolution_floats(mixer: RecurrentSpec) -> int:
    return (mixer.taps - 1) * mixer.channels


def _taps(weights: Weights, mixer: RecurrentSpec, prefix: str) -> Tensor:
    """As [tap, channel], with the bias as one more row."""
    name, channels = prefix + mixer.convolution, mixer.channels
    taps = weights.vector(f"{name}.weight", channels * mixer.taps).view(channels, -1).T
    bias = weights.vector(f"{name}.bias", channels) if weights.has(f"{name}.bias") else taps.new_zeros(channels)
    return torch.cat([taps, bias[None]])


class ShortConv:
    def __init__(self, weights: Weights, mixer: ShortConvSpec, prefix: str, state: int) -> None:
        """`state` is where its part of a slot begins."""
        self._state, self._taps = state, _taps(weights, mixer, prefix)
        self._input = weights.projection(prefix, mixer.projected, weights.spec.hidden)
        self._output = weights.linear(prefix, mixer.output, mixer.width, weights.spec.hidden)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        input_gates, output_gates, values = self._input(inputs).chunk(3, dim=1)
        return self._output(step.recurrence.convolve(self._state, values, self._taps, input_gates, output_gates))


class MatrixState:
    """A gated delta net, or Mamba2."""

    def __init__(self, weights: Weights, mixer: DeltaNetSpec | MambaSpec, prefix: str, state: int) -> None:
        """`state` is where its part of a slot begins."""
        self._mixer, self._state, self._epsilon = mixer, state, weights.spec.norm_epsilon
        self._taps = _taps(weights, mixer, prefix)
        self._input = weights.projection(prefix, mixer.projected, weights.spec.hidden)
        self._output = weights.linear(prefix, mixer.output, mixer.width, weights.spec.hidden)
        module, is_mamba = prefix + mixer.module, isinstance(mixer, MambaSpec)
        names = ("A_log", "dt_bias", "D") if is_mamba else ("A_log", "dt_bias")
        log_rates, *others = (weights.vector(f"{module}.{name}", mixer.heads) for name in names)
        self._constants = torch.stack([log_rates.exp(), *others])
        gains = weights.vector(f"{module}.norm.weight", mixer.width if is_mamba else mixer.value_size)
        self._gains = gains.view(mixer.key_heads, -1) if is_mamba else gains.repeat(mixer.heads, 1)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        mixer, projected, strengths = self._mixer, self._input(inputs), None
        key_width, is_mamba = mixer.key_heads * mixer.key_size, isinstance(mixer, MambaSpec)
        if is_mamba:
            gates, qkv, steps = projected.split([mixer.width, mixer.channels, mixer.heads], dim=1)
        else:
            qkv, gates, strengths, steps = projected.split([mixer.channels, mixer.width, *[mixer.heads] * 2], dim=1)
        qkv = step.recurrence.convolve(self._state, qkv, self._taps)
        if is_mamba:
            values, keys, queries = qkv.split([mixer.width, key_width, key_width], dim=1)
        else:
            queries, keys, values = qkv.split([key_width, key_width, mixer.width], dim=1)
        matrices = self._state + _convolution_floats(mixer)
        mixed = step.recurrence.scan(matrices, mixer, (queries, keys, values), steps, strengths, self._constants)
        return self._output(gated_norm(mixed, gates, self._gains, self._epsilon, gates_first=is_mamba))
