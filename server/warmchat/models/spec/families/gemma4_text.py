"""Gemma 4's text model: two head sizes, layers that read another's KV, an embedding for each layer, and experts."""

from dataclasses import replace
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import gemma2
from warmchat.models.spec.feed_forward import ExpertNorms, ExpertsSpec, LayerInputsSpec, MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec
from warmchat.models.spec.quirks import Quirks

QUIRKS = {"gemma4": Quirks(wraps_text_model=True), "gemma4_text": Quirks(draft_head="assistant")}
QUERY, KEY, VALUE = (f"self_attn.{name}_proj" for name in "qkv")
EXPERT_NORMS = ExpertNorms(
    router="router.scale",
    before="pre_feedforward_layernorm_2",
    after="post_feedforward_layernorm_2",
    after_mlp="post_feedforward_layernorm_1",
)


def describe(config: Any) -> ModelSpec:
    activation, experts, layer_inputs = read.activation(config.hidden_activation), None, None
    if config.enable_moe_block:
        experts = ExpertsSpec(
            config.num_experts,
            config.top_k_experts,
            config.moe_intermediate_size,
            activation,
            router="router.proj",
            module="experts",
            scales="router.per_expert_scale",
            norms=EXPERT_NORMS,
        )
    if width := config.hidden_size_per_layer_input:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise Unsuitable("some of its tokens have no per-layer embedding")
        layer_inputs = LayerInputsSpec(width, activation, config.pad_token_id or 0)
    return with_parts(config, experts, layer_inputs)


def with_parts(config: Any, experts: ExpertsSpec | None, layer_inputs: LayerInputsSpec | None) -> ModelSpec:
    if config.use_bidirectional_attention == "all":
        raise Unsuitable("the fused kernels have causal attention only")
    layers = [_layer(config, index, experts) for index in range(config.num_hidden_layers)]
    return replace(
        read.model(config.per_layer_config[0], layers),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
        layer_inputs=layer_inputs,
    )


def _layer(config: Any, index: int, experts: ExpertsSpec | None) -> LayerSpec:
    attention = _attention(config, index)
    is_wide = config.use_double_wide_mlp and attention.kv_from is not None
    mlp = MlpSpec(config.intermediate_size * (2 if is_wide else 1), read.activation(config.hidden_activation))
    return LayerSpec(attention, mlp, gemma2.NORMS, experts, output_scale="layer_scalar")


def _attention(config: Any, index: int) -> AttentionSpec:
    own, kind = config.per_layer_config[index], config.layer_types[index]
    attention = AttentionSpec(
        1.0,
        read.rope(own, kind),
        read.window(config, kind),
        qk_norm="head",
        kv_heads=own.num_key_value_heads,
        head_size=own.head_dim,
        sees_spans=config.use_bidirectional_attention == "vision" and kind == "sliding_attention",
    )
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers
    if index >= first_sharing:
        source = max(earlier for earlier in range(first_sharing) if config.layer_types[earlier] == kind)
        return replace(attention, qkv=(QUERY,), kv_from=source)
    keys_are_values = config.attention_k_eq_v and kind == "full_attention"
    return replace(attention, qkv=(QUERY, KEY, KEY if keys_are_values else VALUE), norms_values=True)
