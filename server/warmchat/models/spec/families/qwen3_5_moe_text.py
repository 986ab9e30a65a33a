"""Qwen3.5 with experts, and a shared expert that has a gate of its own."""

from dataclasses import replace
from typing import Any

from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import qwen3_5_text, qwen3_moe
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import DeltaNetSpec

QUIRKS = {"qwen3_5_moe": Quirks(wraps_text_model=True), "qwen3_5_moe_text": qwen3_5_text.TEXT_QUIRKS}


def describe(config: Any) -> ModelSpec:
    delta_net = qwen3_5_text.delta_net(config)
    return qwen3_5_text.with_mixers(config, delta_net, lambda _, mixer: sparse_layer(config, mixer, normalised=True))


def sparse_layer(config: Any, mixer: AttentionSpec | DeltaNetSpec, *, normalised: bool) -> LayerSpec:
    shared = MlpSpec(
        config.shared_expert_intermediate_size,
        read.activation(config.hidden_act),
        gate_up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        down="mlp.shared_expert.down_proj",
    )
    experts = replace(qwen3_moe.experts(config, normalised=normalised), shared_gate="mlp.shared_expert_gate")
    return LayerSpec(mixer, shared, experts=experts)
