"""Qwen3-Next: Qwen3.5 with experts, but for the delta net's projections, which are joined and grouped by key head."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.projections import Rows
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import DeltaNetSpec

QUIRKS = {"qwen3_next": Quirks(draft_head="mtp")}


def describe(config: Any) -> ModelSpec:
    def layer(index: int, mixer: AttentionSpec | DeltaNetSpec) -> LayerSpec:
        if qwen3_moe.has_experts(config, index):
            return qwen3_5_moe_text.sparse_layer(config, mixer, normalised=config.norm_topk_prob)
        return LayerSpec(mixer, read.mlp(config))

    return qwen3_5_text.with_mixers(config, _ungrouped(qwen3_5_text.delta_net(config)), layer)


def _ungrouped(net: DeltaNetSpec) -> DeltaNetSpec:
    heads, key = net.heads // net.key_heads, net.key_size  # value heads for each key head
    gates = 2 * key + heads * net.value_size
    period = gates + heads * net.value_size
    return replace(
        net,
        qkv=Rows("linear_attn.in_proj_qkvz", period, ((0, key), (key, 2 * key), (2 * key, gates))),
        gate=Rows("linear_attn.in_proj_qkvz", period, ((gates, period),)),
        strength=Rows("linear_attn.in_proj_ba", 2 * heads, ((0, heads),)),
        step=Rows("linear_attn.in_proj_ba", 2 * heads, ((heads, 2 * heads),)),
    )
