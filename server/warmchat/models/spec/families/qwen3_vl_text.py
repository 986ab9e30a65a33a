"""Qwen3-VL's text model: Qwen3 with three axes of positions. Its first layers also take an image's features."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"qwen3_vl": Quirks(wraps_text_model=True)}


def describe(config: Any) -> ModelSpec:
    layers = [LayerSpec(attention(config), read.mlp(config))] * config.num_hidden_layers
    return replace(read.model(config, layers), takes_deep_embeddings=True)


def attention(config: Any) -> AttentionSpec:
    rope = read.with_axes(config, read.rope(config), usual_sections=(24, 20, 20))
    return replace(read.attention(config, rope), qk_norm="head")
