"""Qwen3: Qwen2 with a norm on each query head and key head."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import qwen2
from warmchat.models.spec.model import ModelSpec


def describe(config: Any) -> ModelSpec:
    spec = qwen2.describe(config)
    layers = [
        replace(layer, mixer=replace(attention, qk_norm="head"))
        for layer, attention in zip(spec.layers, spec.attentions, strict=True)
    ]
    return replace(spec, layers=tuple(layers))
