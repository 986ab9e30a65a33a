"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention that rotates part of each head."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import deepseek_v3
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"glm4_moe": Quirks(allows_partial_rope=True)}


def describe(config: Any) -> ModelSpec:
    attention = read.attention(config, read.partial_rope(config))
    attention = replace(attention, qk_norm="head" if config.use_qk_norm else None)
    return deepseek_v3.with_attention(config, attention, deepseek_v3.dense_at_first(config))
