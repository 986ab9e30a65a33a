"""The recurrent mixers of a `ModelSpec`."""

from dataclasses import dataclass

from warmchat.models.spec.projections import Projected, Source


@dataclass(frozen=True, slots=True)
class ShortConvSpec:
    """Projects to b, c and x, and computes output(c * convolution(b * x))."""

    width: int
    taps: int
    convolution: str = "conv.conv"
    output: str = "conv.out_proj"

    @property
    def channels(self) -> int:
        return self.width

    @property
    def projected(self) -> list[Projected]:
        return [Projected(("conv.in_proj",), 3 * self.width)]


@dataclass(frozen=True, slots=True)
class _MatrixStateSpec:
    """Each head has a matrix that decays, gains the product of a key and a value, and is read with a query.

    Queries, keys and values first pass through a causal convolution. Neighbouring heads share a query and a key.
    """

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    module: str = ""

    @property
    def width(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.width

    @property
    def convolution(self) -> str:
        return f"{self.module}.conv1d"

    @property
    def output(self) -> str:
        return f"{self.module}.out_proj"


@dataclass(frozen=True, slots=True)
class DeltaNetSpec(_MatrixStateSpec):
    """A gated delta net."""

    module: str = "linear_attn"
    qkv: Source = "linear_attn.in_proj_qkv"
    gate: Source = "linear_attn.in_proj_z"
    strength: Source = "linear_attn.in_proj_b"
    step: Source = "linear_attn.in_proj_a"
    has_sigmoid_gate: bool = False  # in place of SiLU

    @property
    def projected(self) -> list[Projected]:
        sizes = {self.qkv: self.channels, self.gate: self.width, self.strength: self.heads, self.step: self.heads}
        return [Projected((source,), outputs) for source, outputs in sizes.items()]


@dataclass(frozen=True, slots=True)
class MambaSpec(_MatrixStateSpec):
    """Mamba2, which calls the query C, the key B and the value x, and has a group for each key head."""

    module: str = "mamba"

    @property
    def projected(self) -> list[Projected]:
        """The gate, x, B, C and the time step."""
        return [Projected((f"{self.module}.in_proj",), self.width + self.channels + self.heads)]


RecurrentSpec = ShortConvSpec | DeltaNetSpec | MambaSpec
