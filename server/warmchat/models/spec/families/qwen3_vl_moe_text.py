"""Qwen3-VL's text model with experts."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import qwen3_moe, qwen3_vl_text
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"qwen3_vl_moe": Quirks(wraps_text_model=True)}


def describe(config: Any) -> ModelSpec:
    spec = qwen3_moe.with_attention(config, qwen3_vl_text.attention(config), normalised=True)
    return replace(spec, takes_deep_embeddings=True)
