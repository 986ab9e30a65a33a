"""SmolLM3: Llama with no RoPE in some layers."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import LayerSpec, ModelSpec


def describe(config: Any) -> ModelSpec:
    rope, mlp = read.rope(config), read.mlp(config)
    # Despite its name, `no_rope_layers` holds 1 for a layer that has RoPE.
    layers = [
        LayerSpec(read.attention(config, rope if has_rope else None, read.window(config, kind)), mlp)
        for kind, has_rope in zip(config.layer_types, config.no_rope_layers, strict=False)
    ]
    return read.model(config, layers)
