"""Qwen3.5: gated delta nets, with gated attention in some layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.projections import Rows
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import DeltaNetSpec

TEXT_QUIRKS = Quirks(allows_partial_rope=True, draft_head="mtp")
QUIRKS = {"qwen3_5": Quirks(wraps_text_model=True), "qwen3_5_text": TEXT_QUIRKS}


def describe(config: Any) -> ModelSpec:
    return with_mixers(config, delta_net(config), lambda _, mixer: LayerSpec(mixer, read.mlp(config)))


def with_mixers(
    config: Any, recurrent: DeltaNetSpec, layer: Callable[[int, AttentionSpec | DeltaNetSpec], LayerSpec]
) -> ModelSpec:
    """`layer` makes a layer from its index and its mixer."""
    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {
        "linear_attention": recurrent,
        "full_attention": gated_attention(config),
    }
    layers = [layer(index, mixers[kind]) for index, kind in enumerate(config.layer_types)]
    return replace(read.model(config, layers), norm_offset=1.0)


def delta_net(config: Any) -> DeltaNetSpec:
    if config.hidden_act != "silu":
        raise Unsuitable(f"the fused kernels have no gated delta net with the {config.hidden_act} activation")
    return DeltaNetSpec(
        config.linear_num_key_heads,
        config.linear_num_value_heads,
        config.linear_key_head_dim,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )


def gated_attention(config: Any) -> AttentionSpec:
    """The query projection holds each head's gate after its query."""
    rope = read.with_axes(config, read.partial_rope(config), usual_sections=(11, 11, 10))
    size = read.head_size(config)
    queries, gates = (Rows("self_attn.q_proj", 2 * size, ((first, first + size),)) for first in (0, size))
    qkv = (queries, "self_attn.k_proj", "self_attn.v_proj")
    return replace(read.attention(config, rope), qk_norm="head", qkv=qkv, gate=gates)
