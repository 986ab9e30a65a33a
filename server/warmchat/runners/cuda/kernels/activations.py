"""The activations of `models.feed_forward.Activation`, in float32."""

import math

import triton
import triton.language as tl

from warmchat.models.spec import feed_forward

GELU_SLOPE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)
SWIGLU_SLOPE = tl.constexpr(feed_forward.SWIGLU_SLOPE)


@triton.jit
def silu(values: tl.tensor) -> tl.tensor:
    return values * tl.sigmoid(values)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        result = silu(gate) * up
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(x)) / 2 is sigmoid(2x)
        result = gate * tl.sigmoid(gate * GELU_SLOPE * (1 + GELU_CUBIC * gate * gate)) * up
    elif ACTIVATION == "relu2":
        result = tl.maximum(up, 0.0) * up
    else:
        gate = tl.minimum(gate, limit)
        result = gate * tl.sigmoid(gate * SWIGLU_SLOPE) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    return result
