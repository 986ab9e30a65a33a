"""A description of a dense decoder model, from which the CPU step and the CUDA layers are both built.

Tensor names are transformers' module names, without `.weight` or `.bias`. A layer's names follow `layer_prefix`.
A projection has a bias if the checkpoint holds one.
"""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Rotates element `i` of a head with element `i + len(frequencies)`. Any further elements are left alone."""

    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]  # for sequences past `ModelSpec.long_rope_after`
    scale: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float  # multiplies each score
    rope: RopeSpec | None
    window: int | None = None  # the tokens that a query sees, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    qk_norm: Literal["head", "projection"] | None = None  # an RMS norm before RoPE, over each head or over them all
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # their outputs are joined
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """Computes down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # their outputs are joined, the gate's first
    down: str = "mlp.down_proj"


@dataclass(frozen=True, slots=True)
class Norms:
    """A layer's RMS norms. One that comes after a block applies before the block's output joins the residual stream."""

    before_attention: str | None = None
    after_attention: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None


PRE_NORMS = Norms(before_attention="input_layernorm", before_mlp="post_attention_layernorm")


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec
    norms: Norms = PRE_NORMS


@dataclass(frozen=True, slots=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * ln(1 + position // period), which keeps attention sharp in long texts."""

    rate: float = 0.0
    period: int = 1


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocabulary: int
    max_positions: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerSpec, ...]
    norm_epsilon: float
    norm_offset: float = 0.0  # added to every norm's stored gains
    embedding_scale: float = 1.0  # multiplies a token's embedding, but not a placeholder's
    input_scale: float = 1.0  # multiplies the first layer's input, wherever that came from
    residual_scale: float = 1.0  # multiplies each block's output as it joins the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    long_rope_after: int | None = None  # LongRoPE: a longer sequence uses `long_frequencies` at all its positions
    query_growth: QueryGrowth = QueryGrowth()
    embeddings: str = "model.embed_tokens"
    layer_names: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    def layer_prefix(self, index: int) -> str:
        return f"{self.layer_names}.{index}."

    @property
    def ropes(self) -> list[RopeSpec]:
        """The distinct RoPE tables, in order of first use."""
        return list(dict.fromkeys(layer.attention.rope for layer in self.layers if layer.attention.rope))

    @property
    def matrix_values(self) -> int:
        """The weights that one token is multiplied by."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.hidden * (self.vocabulary + sum(attention + 3 * layer.mlp.width for layer in self.layers))

    def rope_variant(self, length: int) -> int:
        """1 if a sequence of this length uses the long frequencies, or else 0."""
        return int(self.long_rope_after is not None and length > self.long_rope_after)
