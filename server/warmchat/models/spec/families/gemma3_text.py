"""Gemma 3's text model: Gemma 2 with head norms for its attention soft cap, and a RoPE table for each layer type."""

from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import gemma2
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"gemma3": Quirks(wraps_text_model=True), "gemma3_text": Quirks(overflows_float16=True)}


def describe(config: Any) -> ModelSpec:
    scale = config.query_pre_attn_scalar**-0.5
    attentions = [
        AttentionSpec(scale, read.rope(config, kind), read.window(config, kind), qk_norm="head", sees_spans=True)
        for kind in config.layer_types
    ]
    return gemma2.with_attentions(config, attentions)
