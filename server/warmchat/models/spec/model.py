"""A description of a decoder model, from which the CPU step and the CUDA layers are built.

Tensor names are transformers' module names, without `.weight` or `.bias`. A layer's names follow `layer_prefix`.
A projection has a bias if the checkpoint holds one.
"""

from dataclasses import dataclass
from typing import Literal

from warmchat.models.spec.attention_parts import IndexerSpec, LatentSpec
from warmchat.models.spec.draft_head import DraftHeadSpec
from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE, ExpertsSpec, LayerInputsSpec, MlpSpec
from warmchat.models.spec.projections import Projected, Source
from warmchat.models.spec.recurrent import RecurrentSpec
from warmchat.models.spec.streams import NgramsSpec, StreamsSpec


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Rotates element `i` of a head with element `i + len(frequencies)`. Any further elements are left alone."""

    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]  # for sequences past `ModelSpec.long_rope_after`
    scale: float = 1.0  # multiplies the cosines and sines
    axes: tuple[int, ...] = ()  # for each frequency, which of an image token's time, row and column it turns by


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float  # multiplies each score
    rope: RopeSpec | None
    window: int | None = None  # the tokens that a query sees, its own included
    softcap: float | None = None  # a score becomes softcap * tanh(score / softcap)
    qk_norm: Literal["head", "projection"] | None = None  # an RMS norm before RoPE, over each head or over them all
    qkv: tuple[Source, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # their outputs are joined
    gate: Source | None = None  # its sigmoid multiplies the heads' results
    gates_heads: bool = False  # the gate has one output for each head, and not for each element
    qk_norms: tuple[str, str] | None = ("self_attn.q_norm", "self_attn.k_norm")  # None if they have no gains
    output: str = "self_attn.o_proj"
    kv_heads: int | None = None  # where it differs from the model's
    head_size: int | None = None
    kv_from: int | None = None  # an earlier layer, whose KV this one reads; `qkv` is then the queries alone
    norms_values: bool = False  # with an RMS norm over each head, which has no gains
    sinks: str | None = None  # a parameter: for each head, a score that takes weight in the softmax and has no value
    sees_spans: bool = False  # the tokens of an image see each other both ways; see `Segment.spans`
    latent: LatentSpec | None = None  # `qkv` then gives the queries or their latent, and the KV
    indexer: IndexerSpec | None = None


@dataclass(frozen=True, slots=True)
class Norms:
    """A layer's RMS norms. One that comes after a block applies before the block's output joins the residual stream."""

    before_attention: str | None = None
    after_attention: str | None = None
    before_mlp: str | None = None
    after_mlp: str | None = None
    after_epsilon: float | None = None  # of the norms after a block, where it differs from the model's


PRE_NORMS = Norms(before_attention="input_layernorm", before_mlp="post_attention_layernorm")


@dataclass(frozen=True, slots=True)
class LayerSpec:
    mixer: AttentionSpec | RecurrentSpec | None
    mlp: MlpSpec | None
    norms: Norms = PRE_NORMS
    experts: ExpertsSpec | None = None  # they have the MLP's input, and their results are added to its own
    output_scale: str | None = None  # a tensor of one value, which multiplies the residual stream after the layer
    ngrams: NgramsSpec | None = None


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
    offsets_final_norm: bool = True
    norms_embeddings: bool = False  # with an RMS norm that has no gains, but not a placeholder's
    embedding_scale: float = 1.0  # multiplies a token's embedding, but not a placeholder's
    input_scale: float = 1.0  # multiplies the first layer's input, wherever that came from
    residual_scale: float = 1.0  # multiplies each block's output as it joins the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    long_rope_after: int | None = None  # LongRoPE: a longer sequence uses `long_frequencies` at all its positions
    query_growth: QueryGrowth = QueryGrowth()
    layer_inputs: LayerInputsSpec | None = None
    streams: StreamsSpec | None = None
    takes_deep_embeddings: bool = False  # a placeholder may add to the first layers' outputs; see `Segment.embeddings`
    draft_head: DraftHeadSpec | None = None  # if these layers are the draft head of another model
    embeddings: str = "model.embed_tokens"
    layer_names: str = "model.layers"
    final_norm: str | None = "model.norm"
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
        is_plain = not any(each.gate or each.sinks or each.head_size or each.latent for each in self.attentions)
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
    def ngrams(self) -> list[NgramsSpec]:
        return [layer.ngrams for layer in self.layers if layer.ngrams]

    @property
    def disk_tables(self) -> list[str]:
        """The embedding tables that stay on disk on the CPU, besides that of the tokens."""
        layers = enumerate(self.layers)
        tables = [self.layer_prefix(index) + layer.ngrams.table for index, layer in layers if layer.ngrams]
        return [*tables, LAYER_INPUT_TABLE] if self.layer_inputs else tables

    @property
    def matrix_values(self) -> int:
        """The weights of all matrices but the embedding tables."""
        rows = self.vocabulary  # each of `hidden` weights
        for layer in self.layers:
            rows += sum(part.outputs for part in self.mixer_inputs(layer)) + self.mixer_width(layer)
            rows += (2 + layer.mlp.is_gated) * layer.mlp.width if layer.mlp else 0
            rows += 3 * self.layer_inputs.width if self.layer_inputs else 0
            if experts := layer.experts:
                rows += (2 + experts.is_gated) * experts.count * experts.width
                rows += sum(part.outputs for part in experts.projected)
        if streams := self.streams:
            rows += streams.count * (
                (2 * len(self.layers) + 1) * 2 * streams.rank + 2 * len(self.layers) * streams.count
            )
            rows += (streams.count + 1) * sum(each.width for each in self.ngrams)
        expansions = sum(each.latent.expansion_values(self.heads) for each in self.attentions if each.latent)
        return rows * self.hidden + expansions

    def kv_shape(self, attention: AttentionSpec) -> tuple[int, int]:
        """Its KV heads, and the size of a key."""
        if latent := attention.latent:
            return 1, latent.rank + latent.rotated_size
        return attention.kv_heads or self.kv_heads, attention.head_size or self.head_size

    def mixer_inputs(self, layer: LayerSpec) -> list[Projected]:
        if not isinstance(mixer := layer.mixer, AttentionSpec):
            return mixer.projected if mixer else []
        kv_heads, size = self.kv_shape(mixer)
        if latent := mixer.latent:
            queries = latent.query_rank or self.heads * latent.query_size
            return [Projected(mixer.qkv[:1], queries), Projected(mixer.qkv[1:], size)]
        parts = [Projected(mixer.qkv, (self.heads + (2 * kv_heads if mixer.kv_from is None else 0)) * size)]
        if mixer.gate:
            parts.append(Projected((mixer.gate,), self.heads if mixer.gates_heads else self.mixer_width(layer)))
        return [*parts, mixer.indexer.projected] if mixer.indexer else parts

    def mixer_width(self, layer: LayerSpec) -> int:
        """The inputs of the mixer's output projection."""
        if isinstance(mixer := layer.mixer, AttentionSpec):
            return self.heads * (mixer.latent.value_size if mixer.latent else self.kv_shape(mixer)[1])
        return mixer.width if mixer else 0

    def rope_variant(self, length: int) -> int:
        """1 if a sequence of this length uses the long frequencies, or else 0."""
        return int(self.long_rope_after is not None and length > self.long_rope_after)
