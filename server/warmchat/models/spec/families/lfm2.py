"""LFM2: gated short convolutions, with attention in some layers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec, Norms
from warmchat.models.spec.recurrent import ShortConvSpec

NORMS = Norms(before_attention="operator_norm", before_mlp="ffn_norm")


def describe(config: Any) -> ModelSpec:
    return with_attention(config, lambda _: attention(config), mlp_width=_mlp_width(config))


def attention(config: Any) -> AttentionSpec:
    return replace(
        read.attention(config, read.rope(config)),
        qk_norm="head",
        qk_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
        output="self_attn.out_proj",
    )


def with_attention(
    config: Any, attention_of: Callable[[str], AttentionSpec], norms: Norms = NORMS, mlp_width: int | None = None
) -> ModelSpec:
    """`attention_of` makes the attention for a type of layer."""
    convolution = ShortConvSpec(config.hidden_size, config.conv_L_cache)
    width = mlp_width or config.intermediate_size
    mlp = MlpSpec(width, "silu", ("feed_forward.w1", "feed_forward.w3"), "feed_forward.w2")
    layers = [
        LayerSpec(convolution if kind == "conv" else attention_of(kind), mlp, norms) for kind in config.layer_types
    ]
    return replace(read.model(config, layers, config.norm_eps), final_norm="model.embedding_norm")


def _mlp_width(config: Any) -> int:
    if not config.block_auto_adjust_ff_dim:
        return int(config.intermediate_size)
    width = int(2 * config.intermediate_size / 3)
    if config.block_ffn_dim_multiplier is None:
        return width
    width = int(config.block_ffn_dim_multiplier * width)
    return int(width + -width % config.block_multiple_of)
