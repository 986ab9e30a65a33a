"""Qwen3 with experts."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.feed_forward import ExpertsSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    attention = replace(read.attention(config, read.rope(config), config.sliding_window), qk_norm="head")
    return with_attention(config, attention, normalised=config.norm_topk_prob)


def with_attention(config: Any, attention: AttentionSpec, *, normalised: bool) -> ModelSpec:
    sparse = LayerSpec(attention, None, experts=experts(config, normalised=normalised))
    dense = LayerSpec(attention, read.mlp(config))
    layers = [sparse if has_experts(config, index) else dense for index in range(config.num_hidden_layers)]
    return read.model(config, layers)


def experts(config: Any, *, normalised: bool) -> ExpertsSpec:
    activation = read.activation(config.hidden_act)
    return ExpertsSpec(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, activation, normalised
    )


def has_experts(config: Any, layer: int) -> bool:
    is_turn = (layer + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_turn and layer not in config.mlp_only_layers)
