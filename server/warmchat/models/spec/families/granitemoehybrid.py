"""Granite 4: Mamba2 or attention in each layer, and in some sizes experts beside the MLP."""

import math
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import granite, granitemoe
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.recurrent import MambaSpec


def describe(config: Any) -> ModelSpec:
    rope = read.rope(config) if config.position_embedding_type == "rope" else None
    attention = AttentionSpec(config.attention_multiplier, rope)
    mlp = MlpSpec(
        config.shared_intermediate_size,
        read.activation(config.hidden_act),
        gate_up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
    )
    experts = granitemoe.experts(config) if config.num_local_experts else None
    mixers = [attention if kind == "full_attention" else _mamba(config) for kind in config.layer_types]
    layers = [LayerSpec(mixer, mlp, experts=experts) for mixer in mixers]
    return granite.with_multipliers(config, read.model(config, layers))


def _mamba(config: Any) -> MambaSpec:
    if config.hidden_act != "silu" or tuple(config.time_step_limit) != (0, math.inf):
        raise Unsuitable("the fused kernels cover Mamba2 only with the silu activation and no limit on its time step")
    return MambaSpec(
        config.mamba_n_groups, config.mamba_n_heads, config.mamba_d_state, config.mamba_d_head, config.mamba_d_conv
    )
