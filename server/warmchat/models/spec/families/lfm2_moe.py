"""LFM2 with experts after its first layers."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import lfm2
from warmchat.models.spec.feed_forward import ExpertsSpec
from warmchat.models.spec.model import ModelSpec


def describe(config: Any) -> ModelSpec:
    experts = ExpertsSpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        "silu",
        config.norm_topk_prob,
        router="feed_forward.gate",
        module="feed_forward.experts",
        is_sigmoid=True,
        selection_bias="feed_forward.expert_bias" if config.use_expert_bias else None,
        scale=config.routed_scaling_factor,
    )
    spec, dense = lfm2.with_attention(config, lambda _: lfm2.attention(config)), config.num_dense_layers
    sparse = (replace(layer, mlp=None, experts=experts) for layer in spec.layers[dense:])
    return replace(spec, layers=(*spec.layers[:dense], *sparse))
