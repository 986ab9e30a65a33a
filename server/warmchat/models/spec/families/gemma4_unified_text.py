"""Gemma 4 12B's text model: Gemma 4 without experts or per-layer embeddings."""

from typing import Any

from warmchat.models.spec.families import gemma4_text
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"gemma4_unified": Quirks(wraps_text_model=True), "gemma4_unified_text": Quirks(draft_head="assistant")}


def describe(config: Any) -> ModelSpec:
    return gemma4_text.with_parts(config, experts=None, layer_inputs=None)
