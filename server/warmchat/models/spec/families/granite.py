"""Granite 3: Llama with constant factors on the input, the attention scores, the blocks and the logits."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec(AttentionSpec(config.attention_multiplier, read.rope(config)), read.mlp(config))
    return with_multipliers(config, read.model(config, [layer] * config.num_hidden_layers))


def with_multipliers(config: Any, spec: ModelSpec) -> ModelSpec:
    return replace(
        spec,
        input_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
