"""gpt-oss: attention with sinks, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.feed_forward import SWIGLU_SLOPE, ExpertsSpec
from warmchat.models.spec.model import LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"gpt_oss": Quirks(has_mxfp4_experts=True)}


def describe(config: Any) -> ModelSpec:
    if config.swiglu_alpha != SWIGLU_SLOPE:
        raise Unsuitable(f"the fused kernels have a clamped SwiGLU only with an alpha of {SWIGLU_SLOPE}")
    experts = ExpertsSpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        config.intermediate_size,
        "clamped_swiglu",
        router="mlp.router",
        limit=config.swiglu_limit,
        is_transposed=True,
    )
    attentions = [read.attention(config, read.rope(config), read.window(config, kind)) for kind in config.layer_types]
    layers = [LayerSpec(replace(each, sinks="self_attn.sinks"), None, experts=experts) for each in attentions]
    return read.model(config, layers)
