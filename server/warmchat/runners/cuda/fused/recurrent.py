"""A layer's recurrent mixer, from its input to its output projection."""

import torch
from torch import Tensor

from warmchat.models.spec.recurrent import DeltaNetSpec, MambaSpec, RecurrentSpec, ShortConvSpec
from warmchat.runners.cuda.fused.convolution import Convolution, read_taps
from warmchat.runners.cuda.fused.states import StateLayout
from warmchat.runners.cuda.fused.step import StepContext
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.recurrent import gated_norm


def _convolution(weights: Weights, mixer: RecurrentSpec, prefix: str, states: StateLayout) -> Convolution:
    taps = read_taps(weights, prefix + mixer.convolution, mixer.channels, mixer.taps)
    return Convolution(*taps, states, has_silu=not isinstance(mixer, ShortConvSpec))


class ShortConv:
    def __init__(self, weights: Weights, mixer: ShortConvSpec, prefix: str, states: StateLayout) -> None:
        self._convolution = _convolution(weights, mixer, prefix, states)
        self._input = weights.projection(prefix, mixer.projected, weights.spec.hidden)
        self._output = weights.linear(prefix, mixer.output, mixer.width, weights.spec.hidden)

    def __call__(self, step: StepContext, inputs: Tensor) -> Tensor:
        input_gates, output_gates, values = self._input(inputs).chunk(3, dim=1)
        return self._output(self._convolution(step, values, input_gates, output_gates))


class MatrixState:
    """A gated delta net, or Mamba2."""

    def __init__(self, weights: Weights, mixer: DeltaNetSpec | MambaSpec, prefix: str, states: StateLayout) -> None:
        self._mixer, self._epsilon = mixer, weights.spec.norm_epsilon
        self._convolution = _convolution(weights, mixer, prefix, states)
        self._state = states.take(mixer.key_size * mixer.width)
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
        qkv = self._convolution(step, qkv)
        if is_mamba:
            values, keys, queries = qkv.split([mixer.width, key_width, key_width], dim=1)
        else:
            queries, keys, values = qkv.split([key_width, key_width, mixer.width], dim=1)
        mixed = step.recurrence.scan(self._state, mixer, (queries, keys, values), steps, strengths, self._constants)
        is_sigmoid = isinstance(mixer, DeltaNetSpec) and mixer.has_sigmoid_gate
        normed = gated_norm(mixed, gates, self._gains, self._epsilon, gates_first=is_mamba, is_sigmoid=is_sigmoid)
        return self._output(normed)
