"""Granite 4, in its sizes that have neither Mamba layers nor experts."""

from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.families import _config as read
from warmchat.models.families import granite
from warmchat.models.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    if config.num_local_experts or set(config.layer_types) != {"full_attention"}:
        raise Unsuitable("the fused kernels cover granitemoehybrid only without Mamba layers and experts")
    rope = read.rope(config) if config.position_embedding_type == "rope" else None
    mlp = MlpSpec(
        config.shared_intermediate_size,
        read.activation(config.hidden_act),
        gate_up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
    )
    layer = LayerSpec(AttentionSpec(config.attention_multiplier, rope), mlp)
    return granite.with_multipliers(config, read.model(config, [layer] * config.num_hidden_layers))
