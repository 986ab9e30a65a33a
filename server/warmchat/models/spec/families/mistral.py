"""Mistral: Llama with one sliding window for all layers, or none."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec(read.attention(config, read.rope(config), config.sliding_window), read.mlp(config))
    return read.model(config, [layer] * config.num_hidden_layers)
