"""Llama and SmolLM2. A `sliding_window` left over from a converted model is ignored, as transformers ignores it."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    layer = LayerSpec(read.attention(config, read.rope(config)), read.mlp(config))
    return read.model(config, [layer] * config.num_hidden_layers)
