"""Ministral 3: Mistral with queries that grow with their position."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import mistral
from warmchat.models.spec.model import ModelSpec, QueryGrowth
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"mistral3": Quirks(wraps_text_model=True, has_wrong_split_pattern=True)}  # it may also wrap a `mistral`


def describe(config: Any) -> ModelSpec:
    rope = config.rope_parameters
    growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return replace(mistral.describe(config), query_growth=growth)
