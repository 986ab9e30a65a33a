"""Describes an encoder's layer by its tensors. They may be on the meta device, if only sizes are wanted."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from warmchat.models.quantise.weight_format import INT8
from warmchat.runners.cpu.kernels.target import LANES

# transformers' names. The kernels use the tanh approximation for all, as it is far closer than `int8` rounds.
GELUS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")

Bounds = tuple[Tensor, Tensor]  # the lowest value and the highest


class Linear(NamedTuple):
    weight: Tensor  # [output, input]
    bias: Tensor | None = None
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None

    @classmethod
    def of(cls, module: Any) -> "Linear":
        return cls(module.weight, module.bias)


class Norm(NamedTuple):
    gains: Tensor
    biases: Tensor | None  # None for an RMS norm
    epsilon: float
    # Given if its result replaces the residual stream, as in BERT: the mean square of each of that result's elements.
    residual_squares: Tensor | None = None

    @classmethod
    def of(cls, layer_norm: Any, residual_squares: Tensor | None = None) -> "Norm":
        return cls(layer_norm.weight, layer_norm.bias, layer_norm.eps, residual_squares)


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderLayer:
    """Attention among all of a sequence's tokens, and then an MLP. An encoder's layers all have the same sizes."""

    before_attention: Norm
    qkv: tuple[Linear, ...]
    head_size: int
    scale: float
    head_norms: tuple[Norm, Norm] | None = None  # RMS norms of queries and keys; the values then get one without gains
    # If there is RoPE, an order of a head's elements in which it pairs the first half with the second.
    rope_order: list[int] | None = None
    output: Linear
    after_attention: Norm | None = None  # an RMS norm, like `after_mlp`

    before_mlp: Norm
    gate: Linear | None = None
    up: Linear
    activation: str
    down: Linear
    after_mlp: Norm | None = None

    @property
    def width(self) -> int:
        return len(self.output.weight)

    @property
    def heads(self) -> int:
        return len(self.qkv[0].weight) // self.head_size

    @property
    def key_heads(self) -> int:
        return len(self.qkv[1].weight) // self.head_size

    @property
    def padded_head_size(self) -> int:
        return self.head_size + -self.head_size % LANES

    @property
    def padded_mlp_width(self) -> int:
        return len(self.up.weight) + -len(self.up.weight) % INT8.block

    @property
    def is_supported(self) -> bool:
        widths = self.width, self.heads * self.padded_head_size
        return self.activation in GELUS and not any(width % INT8.block for width in widths)

    @property
    def packed_bytes(self) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.padded_head_size
        mlp = (3 if self.gate else 2) * self.padded_mlp_width
        return int((attention + mlp) * self.width * INT8.bits_per_weight / 8)
