"""Reads the config fields that most families have in common."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from warmchat.errors import Unsuitable
from warmchat.models.spec.feed_forward import Activation, MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec, RopeSpec

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
SCALED_ROPES = ("linear", "llama3", "yarn", "longrope", "proportional")


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise Unsuitable(f"the fused kernels have no {name} activation")
    return ACTIVATIONS[name]


def rope(config: Any, layer_type: str | None = None, *, rotated_share: float = 1.0) -> RopeSpec:
    """Give `layer_type` where the config has RoPE parameters for each type of layer."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    if (kind := parameters["rope_type"]) == "default":
        rotated = int(head_size(config) * rotated_share)
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated)
        return RopeSpec(tuple(frequencies.tolist()), tuple(frequencies.tolist()))
    if kind not in SCALED_ROPES:
        raise Unsuitable(f"the fused kernels have no {kind} RoPE")
    short, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=config.max_position_embeddings, layer_type=layer_type)
    return RopeSpec(tuple(short.tolist()), tuple(long.tolist()), float(scale))


def partial_rope(config: Any) -> RopeSpec:
    return rope(config, rotated_share=config.rope_parameters.get("partial_rotary_factor", 1.0))


def with_axes(config: Any, plain: RopeSpec, usual_sections: tuple[int, int, int]) -> RopeSpec:
    """Qwen's interleaved M-RoPE: the axes take turns, until the row and the column have had their sections."""
    sections = config.rope_parameters.get("mrope_section", usual_sections)
    axes = (index % 3 if index < 3 * sections[index % 3] else 0 for index in range(len(plain.frequencies)))
    return replace(plain, axes=tuple(axes))


def window(config: Any, layer_type: str) -> int | None:
    return config.sliding_window if layer_type == "sliding_attention" else None


def attention(config: Any, rope: RopeSpec | None, window: int | None = None) -> AttentionSpec:
    return AttentionSpec(head_size(config) ** -0.5, rope, window)


def mlp(config: Any) -> MlpSpec:
    return MlpSpec(config.intermediate_size, activation(config.hidden_act))


def model(config: Any, layers: Iterable[LayerSpec], norm_epsilon: float | None = None) -> ModelSpec:
    is_long_rope = getattr(config, "rope_parameters", {}).get("rope_type") == "longrope"
    return ModelSpec(
        vocabulary=config.vocab_size,
        max_positions=config.max_position_embeddings,
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size(config),
        layers=tuple(layers),
        norm_epsilon=config.rms_norm_eps if norm_epsilon is None else norm_epsilon,
        long_rope_after=config.rope_parameters["original_max_position_embeddings"] if is_long_rope else None,
    )
