"""LFM3: LFM2 with windows, a gate for each attention head, and norms on both sides of each block."""

from dataclasses import replace
from functools import partial
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import lfm2
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"lfm3": Quirks(stored_names=((".self_attn.gate_proj.", ".self_attn.g_proj."),))}
SANDWICH_NORMS = replace(lfm2.NORMS, after_attention="post_operator_norm", after_mlp="post_ffn_norm")


def describe(config: Any) -> ModelSpec:
    norms = SANDWICH_NORMS if config.use_sandwich_norm else lfm2.NORMS
    return lfm2.with_attention(config, partial(_attention, config), norms)


def _attention(config: Any, kind: str) -> AttentionSpec:
    attention = replace(read.attention(config, read.rope(config, kind), read.window(config, kind)), qk_norm="head")
    return replace(attention, gate="self_attn.g_proj", gates_heads=True) if config.use_attention_gate else attention
