"""Qwen2 and Qwen2.5: Llama with a sliding window in the layers that ask for one."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    rope, mlp = read.rope(config), read.mlp(config)
    layers = [LayerSpec(read.attention(config, rope, read.window(config, kind)), mlp) for kind in config.layer_types]
    return read.model(config, layers)
