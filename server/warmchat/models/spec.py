"""A description of a decoder model, from which the CPU step is built, and for a dense one the CUDA layers too.

Tensor names are transformers' module names, without `.weight` or `.bias`. A layer's names follow `layer_prefix`.
A projection has a bias if the checkpoint holds one.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# The last two: relu(up) ** 2, with no gate; and (up + 1) * gate * sigmoid(SWIGLU_SLOPE * gate), after clamping both.
Activation = Literal["silu", "gelu_tanh", "relu2", "clamped_swiglu"]
SWIGLU_SLOPE = 1.702
LAYER_INPUT_TABLE = "model.embed_tokens_per_layer"  # see `LayerInputsSpec`


@dataclass(frozen=True, slots=True)
class Rows:
    """Some outputs of a projection whose outputs repeat a pattern, such as a query and then a gate for each head."""

    module: str
    period: int
    spans: tuple[tuple[int, int], ...]  # each gives its range of every period, before the next span does

    def indices(self, outputs: int) -> list[int]:
        periods = range(0, outputs - self.period + 1, self.period)
        return [start + row for span in self.spans for start in periods for row in range(*span)]


Source = str | Rows  # a whole projection, or some of its outputs


def module_of(source: Source) -> str:
    return source if isinstance(source, str) else source.module


class Projected(NamedTuple):
    """Values that one or more projections make from the same input."""

    sources: tuple[Source, ...]  # their outputs are joined
    outputs: int
    is_exact: bool = False  # its weights are too few to be worth quantising, and decide much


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
    qkv: tuple[Source, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # their outputs are joined
    gate: Source | None = None  # its sigmoid multiplies the heads' results
    qk_norms: tuple[str, str] = ("self_attn.q_norm", "self_attn.k_norm")
    output: str = "self_attn.o_proj"
    kv_heads: int | None = None  # where it differs from the model's
    head_size: int | None = None
    kv_from: int | None = None  # an earlier layer, whose KV this one reads; `qkv` is then the queries alone
    norms_values: bool = False  # with an RMS norm over each head, which has no gains
    sinks: str | None = None  # a parameter: for each head, a score that takes weight in the softmax and has no value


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


@dataclass(frozen=True, slots=True)
class ExpertNorms:
    """Norms that keep a layer's experts apart from its MLP."""

    router: str  # a parameter: gains that are divided by the root of the hidden size
    before: str
    after: str
    after_mlp: str


@dataclass(frozen=True, slots=True)
class ExpertsSpec:
    """A router chooses MLPs for each token, and weights their results by its softmax."""

    count: int
    chosen: int
    width: int
    activation: Activation
    normalised: bool = True  # the softmax is over the chosen experts alone
    router: str = "mlp.gate"
    module: str = "mlp.experts"  # has the parameters that `experts.py` names
    shared_gate: str | None = None  # its sigmoid multiplies the result of the layer's own MLP
    selection_bias: str | None = None  # a parameter; scores are then sigmoids, and it is added only to choose by them
    scales: str | None = None  # a parameter that multiplies each expert's weight
    scale: float = 1.0
    limit: float = 0.0  # of a clamped SwiGLU
    is_transposed: bool = False  # the parameters are [expert, input, output], with gate and up outputs in turn
    norms: ExpertNorms | None = None

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def projected(self) -> list[Projected]:
        router = Projected((self.router,), self.count, is_exact=True)
        return [router, Projected((self.shared_gate,), 1, is_exact=True)] if self.shared_gate else [router]


@dataclass(frozen=True, slots=True)
class MlpSpec:
    """Computes down(activation(gate(x)) * up(x))."""

    width: int
    activation: Activation
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # their outputs are joined, the gate's first
    down: str = "mlp.down_proj"

    @property
    def is_gated(self) -> bool:
        return self.activation != "relu2"

    @property
    def projected(self) -> list[Projected]:
        return [Projected(self.gate_up, (1 + self.is_gated) * self.width)]


@dataclass(frozen=True, slots=True)
class LayerInputsSpec:
    """Each token has a vector for each layer, from a table and from a projection of its embedding.

    A layer ends by adding norm(output(activation(gate(x)) * vector)) to the residual stream.
    """

    width: int
    activation: Activation
    projection: str = "model.per_layer_model_projection"
    projection_norm: str = "model.per_layer_projection_norm"
    gate: str = "per_layer_input_gate"
    output: str = "per_layer_projection"
    norm: str = "post_per_layer_input_norm"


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
    mixer: AttentionSpec | RecurrentSpec | None
    mlp: MlpSpec | None
    norms: Norms = PRE_NORMS
    experts: ExpertsSpec | None = None  # they have the MLP's input, and their results are added to its own
    output_scale: str | None = None  # a tensor of one value, which multiplies the residual stream after the layer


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
    layer_inputs: LayerInputsSpec | None = None
    embeddings: str = "model.embed_tokens"
    layer_names: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    def layer_prefix(self, index: int) -> str:
        return f"{self.layer_names}.{index}."

    @property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def recurrent_mixers(self) -> list[RecurrentSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, RecurrentSpec)]

    @property
    def is_dense(self) -> bool:
        """Whether every layer is plain attention and an MLP."""
        is_plain = not any(each.gate or each.sinks or each.head_size for each in self.attentions)
        return is_plain and all(
            isinstance(layer.mixer, AttentionSpec) and layer.mlp and not layer.experts for layer in self.layers
        )

    @property
    def has_transposed_experts(self) -> bool:
        return any(layer.experts and layer.experts.is_transposed for layer in self.layers)

    @property
    def ropes(self) -> list[RopeSpec]:
        """The distinct RoPE tables, in order of first use."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions if attention.rope))

    @property
    def matrix_values(self) -> int:
        """The weights of all matrices but the embedding table."""
        rows = self.vocabulary  # each of `hidden` weights
        for layer in self.layers:
            rows += sum(part.outputs for part in self.mixer_inputs(layer)) + self.mixer_width(layer)
            rows += (2 + layer.mlp.is_gated) * layer.mlp.width if layer.mlp else 0
            rows += 3 * self.layer_inputs.width if self.layer_inputs else 0
            if experts := layer.experts:
                rows += (2 + experts.is_gated) * experts.count * experts.width
                rows += sum(part.outputs for part in experts.projected)
        return rows * self.hidden

    def kv_shape(self, attention: AttentionSpec) -> tuple[int, int]:
        """Its KV heads, and the size of a head."""
        return attention.kv_heads or self.kv_heads, attention.head_size or self.head_size

    def mixer_inputs(self, layer: LayerSpec) -> list[Projected]:
        if not isinstance(mixer := layer.mixer, AttentionSpec):
            return mixer.projected if mixer else []
        kv_heads, size = self.kv_shape(mixer)
        qkv = Projected(mixer.qkv, (self.heads + (2 * kv_heads if mixer.kv_from is None else 0)) * size)
        return [qkv, Projected((mixer.gate,), self.mixer_width(layer))] if mixer.gate else [qkv]

    def mixer_width(self, layer: LayerSpec) -> int:
        """The inputs of the mixer's output projection."""
        if isinstance(layer.mixer, AttentionSpec):
            return self.heads * self.kv_shape(layer.mixer)[1]
        return layer.mixer.width if layer.mixer else 0

    def rope_variant(self, length: int) -> int:
        """1 if a sequence of this length uses the long frequencies, or else 0."""
        return int(self.long_rope_after is not None and length > self.long_rope_after)
