"""OLMo 3: OLMo 2 with sliding windows, and a RoPE table for each layer type."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import olmo2
from warmchat.models.spec.model import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layers = []
    for kind in config.layer_types:
        attention = read.attention(config, read.rope(config, kind), read.window(config, kind))
        layers.append(LayerSpec(replace(attention, qk_norm="projection"), read.mlp(config), olmo2.NORMS))
    return read.model(config, layers)
