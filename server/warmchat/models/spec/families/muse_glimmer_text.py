"""Muse Glimmer's text model: Gemma 2's norms, gated attention, and no RoPE in the layers that have no window."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import gemma2
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"muse_glimmer": Quirks(wraps_text_model=True)}


def describe(config: Any) -> ModelSpec:
    scale, rope = config.qk_scale_factor * read.head_size(config) ** -0.5, read.rope(config)
    attention = AttentionSpec(scale, None, qk_norm="head", qk_norms=None, gate="self_attn.gate_proj")
    mlp = MlpSpec(config.intermediate_size, read.activation(config.hidden_activation))
    norms = replace(gemma2.NORMS, after_epsilon=config.post_norm_eps)
    layers = [
        LayerSpec(replace(attention, rope=rope if theta else None, window=read.window(config, kind)), mlp, norms)
        for kind, theta in zip(config.layer_types, config.layer_rope_theta, strict=True)
    ]
    return replace(
        read.model(config, layers),
        norm_offset=1.0,
        offsets_final_norm=False,
        norms_embeddings=True,
        logit_scale=config.output_multiplier,
        logit_softcap=config.final_logit_softcapping,
    )
