"""Qwen4: Qwen3.5 with several residual streams in place of its norms, and an indexer in its attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warmchat.models.spec.attention_parts import IndexerSpec
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import qwen3_5_text
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec, Norms
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import DeltaNetSpec
from warmchat.models.spec.streams import StreamsSpec

TEXT_QUIRKS = Quirks(allows_partial_rope=True)
QUIRKS = {"qwen4": Quirks(wraps_text_model=True), "qwen4_text": TEXT_QUIRKS}


def describe(config: Any) -> ModelSpec:
    return with_layers(config, lambda _, mixer: LayerSpec(mixer, read.mlp(config)))


def with_layers(config: Any, layer: Callable[[int, AttentionSpec | DeltaNetSpec], LayerSpec]) -> ModelSpec:
    """`layer` makes a layer from its index and its mixer."""
    group = config.indexer_compress_ratio
    indexer = IndexerSpec(config.indexer_n_heads, config.indexer_head_dim, group, config.indexer_budget // group)
    delta_net = replace(qwen3_5_text.delta_net(config), has_sigmoid_gate=config.output_gate_type == "sigmoid")
    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {
        "linear_attention": delta_net,
        "indexed_attention": replace(qwen3_5_text.gated_attention(config), indexer=indexer),
    }
    layers = [replace(layer(index, mixers[kind]), norms=Norms()) for index, kind in enumerate(config.layer_types)]
    streams = StreamsSpec(config.hc_count, config.hc_lowrank)
    return replace(read.model(config, layers), norm_offset=1.0, streams=streams, final_norm=None)
