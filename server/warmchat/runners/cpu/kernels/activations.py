"""Non-linear functions of a vector."""

import math
from typing import Any

from warmchat.models.spec.feed_forward import SWIGLU_SLOPE
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.operations import GELU_TANH, RELU2, SILU
from warmchat.runners.cpu.kernels.vector import add, divide, exp2, fma, larger, multiply, splat, subtract

LOG2_E = math.log2(math.e)
GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715

Vector = Any  # see `vector.py`


@kernel
def times_sigmoid(value: Vector, argument: Vector) -> Vector:
    return divide(value, add(splat(1.0), exp2(multiply(argument, splat(-LOG2_E)))))


@kernel
def silu(value: Vector) -> Vector:
    return times_sigmoid(value, value)


@kernel
def gelu_tanh(value: Vector) -> Vector:
    """The tanh approximation of GELU, written with (1 + tanh(x)) / 2 = sigmoid(2x)."""
    slope = fma(multiply(value, value), splat(GELU_SLOPE * GELU_CUBIC), splat(GELU_SLOPE))
    return times_sigmoid(value, multiply(value, slope))


@kernel
def _at_most(value: Vector, limit: float) -> Vector:
    return subtract(splat(0.0), larger(splat(-limit), subtract(splat(0.0), value)))


@kernel
def activate(activation: int, gate: Vector, up: Vector, limit: float) -> Vector:
    """See `models.feed_forward.Activation`."""
    if activation == SILU:
        return multiply(up, silu(gate))
    if activation == GELU_TANH:
        return multiply(up, gelu_tanh(gate))
    if activation == RELU2:
        return multiply(larger(splat(0.0), up), up)
    gate, up = _at_most(gate, limit), larger(splat(-limit), _at_most(up, limit))
    return multiply(add(up, splat(1.0)), times_sigmoid(gate, multiply(gate, splat(SWIGLU_SLOPE))))


@kernel
def softcap(value: Vector, cap: float) -> Vector:
    """cap * tanh(value / cap)."""
    return subtract(times_sigmoid(splat(2 * cap), multiply(value, splat(2 / cap))), splat(cap))
