"""Checkpoints that wrap a text model in an image model. The runners see only the text model."""

import copy
import re
from collections.abc import Collection
from typing import Any

# An image is only input embeddings for the text model, and the server runs the vision tower that makes them.
VISION_FAMILIES = ("idefics3", "smolvlm")
# The vision tower is never loaded, so images are off.
TEXT_ONLY_FAMILIES = ("gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe")

HEAD = "lm_head.weight"
# transformers has moved the text model about, and checkpoints and adapters exist with each of these prefixes.
HEAD_PREFIX = re.compile(r"^(model\.)?language_model\.lm_head\.")
TEXT_PREFIX = re.compile(r"^(model\.text_model|(model\.)?language_model(\.model)?)\.")
# Qwen3.5 also has `mtp`, an extra layer that predicts further tokens.
UNUSED_TOWER = re.compile(r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|multi_modal_projector|visual|mtp)\.")
BACKBONE = re.compile(r"^backbone\.")  # Nemotron-H's older name for its model


def is_wrapped(config: Any) -> bool:
    return config.model_type in VISION_FAMILIES + TEXT_ONLY_FAMILIES


def text_name(config: Any, name: str) -> str | None:
    """The name of a tensor or module in the text-only causal LM, or None for part of a tower that is never loaded."""
    if not is_wrapped(config):
        return BACKBONE.sub("model.", name) if config.model_type == "nemotron_h" else name
    if config.model_type in TEXT_ONLY_FAMILIES and UNUSED_TOWER.match(name):
        return None
    return TEXT_PREFIX.sub("model.", HEAD_PREFIX.sub("lm_head.", name))


def text_config(config: Any, stored_names: Collection[str]) -> Any:
    """The wrapped text model's config, with the settings that only the outer config holds."""
    text = copy.deepcopy(config.text_config)
    # Mistral 3's outer config ties the head by default, even where the checkpoint has a head of its own.
    has_own_head = any(text_name(config, name) == HEAD for name in stored_names)
    text.tie_word_embeddings = bool(config.tie_word_embeddings) and not has_own_head
    text.dtype = config.dtype or text.dtype
    for setting in ("eos_token_id", "quantization_config"):
        if (value := getattr(config, setting, None)) is not None:
            setattr(text, setting, value)
    return text
