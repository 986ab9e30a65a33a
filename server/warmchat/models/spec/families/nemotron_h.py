"""Nemotron-H: each layer is only Mamba2, attention without RoPE, an MLP or experts. Its MLPs have no gate."""

import math
from dataclasses import replace
from typing import Any

from warmchat.errors import Unsuitable
from warmchat.models.spec.families import _config as read
from warmchat.models.spec.families import deepseek_v3
from warmchat.models.spec.feed_forward import MlpSpec
from warmchat.models.spec.model import LayerSpec, ModelSpec, Norms
from warmchat.models.spec.quirks import Quirks
from warmchat.models.spec.recurrent import MambaSpec

QUIRKS = {"nemotron_h": Quirks(stored_prefix="backbone.", allows_partial_rope=True)}  # it never applies RoPE
NORMS = Norms(before_attention="norm", before_mlp="norm")


def describe(config: Any) -> ModelSpec:
    if (config.mlp_hidden_act, config.mamba_hidden_act, *config.time_step_limit) != ("relu2", "silu", 0, math.inf):
        raise Unsuitable("the fused kernels cover nemotron_h only with relu2, silu and no limit on its time step")
    spec = read.model(config, [_layer(config, kind) for kind in config.layers_block_type], config.layer_norm_epsilon)
    return replace(spec, embeddings="model.embeddings", final_norm="model.norm_f")


def _layer(config: Any, kind: str) -> LayerSpec:
    if kind == "linear_attention":
        sizes = config.n_groups, config.mamba_num_heads, config.ssm_state_size, config.mamba_head_dim
        return LayerSpec(MambaSpec(*sizes, config.conv_kernel, "mixer"), None, NORMS)
    if kind == "full_attention":
        qkv = tuple(f"mixer.{name}_proj" for name in "qkv")
        return LayerSpec(replace(read.attention(config, None), qkv=qkv, output="mixer.o_proj"), None, NORMS)
    if kind == "mlp":
        return LayerSpec(None, _mlp("mixer", config.intermediate_size), NORMS)
    if config.moe_latent_size:
        raise Unsuitable("the fused kernels have no experts in a latent space")
    experts = deepseek_v3.experts(config, "relu2", "mixer")
    return LayerSpec(None, _mlp("mixer.shared_experts", config.moe_shared_expert_intermediate_size), NORMS, experts)


def _mlp(module: str, width: int) -> MlpSpec:
    return MlpSpec(width, "relu2", (f"{module}.up_proj",), f"{module}.down_proj")
