"""OLMo 2: norms after each block and none before, and one norm over all query heads and one over all key heads."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec, Norms

NORMS = Norms(after_attention="post_attention_layernorm", after_mlp="post_feedforward_layernorm")


def describe(config: Any) -> ModelSpec:
    attention = replace(read.attention(config, read.rope(config)), qk_norm="projection")
    return read.model(config, [LayerSpec(attention, read.mlp(config), NORMS)] * config.num_hidden_layers)
