"""Granite 3 with experts."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import granite
from warmchat.models.spec.feed_forward import ExpertsSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec(AttentionSpec(config.attention_multiplier, read.rope(config)), None, experts=experts(config))
    return granite.with_multipliers(config, read.model(config, [layer] * config.num_hidden_layers))


def experts(config: Any) -> ExpertsSpec:
    return ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        read.activation(config.hidden_act),
        router="block_sparse_moe.router",
        module="block_sparse_moe.experts",
    )
