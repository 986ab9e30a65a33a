"""Phi-3, 3.5 and 4: Mistral with fused projections, and RoPE that may cover only part of a head."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"phi3": Quirks(allows_partial_rope=True)}


def describe(config: Any) -> ModelSpec:
    rope = read.rope(config, rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0))
    attention = replace(read.attention(config, rope, config.sliding_window), qkv=("self_attn.qkv_proj",))
    mlp = replace(read.mlp(config), gate_up=("mlp.gate_up_proj",))
    return read.model(config, [LayerSpec(attention, mlp)] * config.num_hidden_layers)
