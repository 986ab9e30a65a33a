"""Gemma 2: norms on both sides of each block, GELU, soft caps, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec, Norms

NORMS = Norms(
    before_attention="input_layernorm",
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def describe(config: Any) -> ModelSpec:
    scale, rope = config.query_pre_attn_scalar**-0.5, read.rope(config)
    attentions = [
        AttentionSpec(scale, rope, read.window(config, kind), softcap=config.attn_logit_softcapping)
        for kind in config.layer_types
    ]
    return with_attentions(config, attentions)


def with_attentions(config: Any, attentions: list[AttentionSpec]) -> ModelSpec:
    """The parts that all Gemmas share, around each layer's own attention."""
    if config.use_bidirectional_attention:
        raise Unsuitable("the fused kernels have causal attention only")
    mlp = MlpSpec(config.intermediate_size, read.activation(config.hidden_activation))
    return replace(
        read.model(config, [LayerSpec(attention, mlp, NORMS) for attention in attentions]),
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )
