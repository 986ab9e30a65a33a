"""DeepSeek-V3: latent attention, and after the first layers a shared expert beside experts that are chosen by group."""

from collections.abc import Iterable
from typing import Any

from transformers.modeling_rope_utils import yarn_apply_mscale

from warmchat.models.spec.attention_parts import LatentSpec
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.feed_forward import Activation, ExpertsSpec, MlpSpec
from warmchat.models.spec.model import AttentionSpec, LayerSpec, ModelSpec, RopeSpec


def describe(config: Any) -> ModelSpec:
    return with_attention(config, latent_attention(config, read.rope(config)), dense_at_first(config))


def latent_attention(config: Any, rope: RopeSpec) -> AttentionSpec:
    sizes = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    latent = LatentSpec(config.kv_lora_rank, config.q_lora_rank, *sizes, bool(config.rope_interleave))
    queries = "self_attn.q_a_proj" if latent.query_rank else "self_attn.q_proj"
    scale = yarn_apply_mscale(config.rope_parameters, latent.query_size**-0.5)
    return AttentionSpec(scale, rope, qkv=(queries, "self_attn.kv_a_proj_with_mqa"), latent=latent)


def dense_at_first(config: Any) -> list[bool]:
    return [index < config.first_k_dense_replace for index in range(config.num_hidden_layers)]


def with_attention(config: Any, attention: AttentionSpec, are_dense: Iterable[bool]) -> ModelSpec:
    activation, module = read.activation(config.hidden_act), "mlp.shared_experts"
    width = config.moe_intermediate_size * config.n_shared_experts
    shared = MlpSpec(width, activation, (f"{module}.gate_proj", f"{module}.up_proj"), f"{module}.down_proj")
    sparse = LayerSpec(attention, shared if width else None, experts=experts(config, activation, "mlp"))
    return read.model(config, [LayerSpec(attention, read.mlp(config)) if dense else sparse for dense in are_dense])


def experts(config: Any, activation: Activation, module: str) -> ExpertsSpec:
    return ExpertsSpec(
        config.n_routed_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        activation,
        config.norm_topk_prob,
        router=f"{module}.gate",
        module=f"{module}.experts",
        is_sigmoid=True,
        selection_bias=f"{module}.gate.e_score_correction_bias",
        groups=config.n_group,
        chosen_groups=config.topk_group,
        scale=config.routed_scaling_factor,
    )
