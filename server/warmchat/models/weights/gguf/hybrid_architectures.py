"""The transformers config of each GGUF architecture that has recurrent layers or experts and a `ModelSpec`."""

from warmchat.models.weights.gguf.decoder import (
    Architecture,
    ConfigFields,
    count_layers,
    decoder_fields,
    granite_multipliers,
    inputs_of,
)
from warmchat.models.weights.gguf.deepseek import glm4_moe_fields, latent_attention_fields
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.layer_types import attending_layers
from warmchat.models.weights.gguf.lfm import lfm2_fields, lfm2_moe_fields, lfm3_fields
from warmchat.models.weights.gguf.qwen import qwen3_5_fields, qwen3_moe_fields, qwen3_vl_fields, qwen4_fields


def _granite_with_parts(file: GgufFile) -> ConfigFields:
    """Any Granite with experts or Mamba layers. llama.cpp uses `rope.scaling.finetuned` as its switch for RoPE."""
    experts, layers = file.get("expert_count", 0), attending_layers(file, "linear_attention")
    shared = "blk.0.ffn_down_shexp.weight" if experts else "blk.0.ffn_down.weight"
    fields = decoder_fields(file, "granitemoehybrid" if shared in file.tensors else "granitemoe")
    fields |= granite_multipliers(file, fields["head_dim"])
    fields |= {"num_local_experts": experts, "num_experts_per_tok": file.get("expert_used_count", 0)}
    if shared not in file.tensors:
        return fields
    fields |= layers | {"shared_intermediate_size": file.shape(shared)[-1]}
    fields["position_embedding_type"] = "rope" if file.get("rope.scaling.finetuned", True) else "nope"
    if "linear_attention" not in layers["layer_types"]:
        return fields
    width, heads = file.require("ssm.inner_size"), file.require("ssm.time_step_rank")
    return fields | {
        "mamba_n_heads": heads,
        "mamba_d_head": width // heads,
        "mamba_expand": width // fields["hidden_size"],
        "mamba_n_groups": file.require("ssm.group_count"),
        "mamba_d_state": file.require("ssm.state_size"),
        "mamba_d_conv": file.require("ssm.conv_kernel"),
        "mamba_conv_bias": any(name.endswith(".ssm_conv1d.bias") for name in file.tensors),
    }


def _gpt_oss(file: GgufFile) -> ConfigFields:
    fields = decoder_fields(file, "gpt_oss")
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"].setdefault("truncate", False)
    return fields | {
        "num_local_experts": file.require("expert_count"),
        "num_experts_per_tok": file.require("expert_used_count"),
        "sliding_window": file.require("attention.sliding_window"),
    }


def _nemotron_h(file: GgufFile) -> ConfigFields:
    kinds = {"ssm_in": "linear_attention", "attn_output": "full_attention", "ffn_gate_inp": "moe"}
    layers = [
        next((kind for tensor, kind in kinds.items() if f"blk.{layer}.{tensor}.weight" in file.tensors), "mlp")
        for layer in range(count_layers(file))
    ]
    fields = decoder_fields(file, "nemotron_h")
    heads = file.require("ssm.time_step_rank")
    del fields["rope_parameters"], fields["num_hidden_layers"]
    fields |= {
        "layers_block_type": layers,
        "layer_norm_epsilon": fields["rms_norm_eps"],
        "intermediate_size": inputs_of(file, "ffn_down") or fields["intermediate_size"],
        "mamba_num_heads": heads,
        "mamba_head_dim": file.require("ssm.inner_size") // heads,
        "n_groups": file.require("ssm.group_count"),
        "ssm_state_size": file.require("ssm.state_size"),
        "conv_kernel": file.require("ssm.conv_kernel"),
    }
    if "moe" not in layers:
        return fields
    return fields | {
        "n_routed_experts": file.require("expert_count"),
        "num_experts_per_tok": file.require("expert_used_count"),
        "moe_intermediate_size": inputs_of(file, "ffn_down_exps"),
        "moe_shared_expert_intermediate_size": inputs_of(file, "ffn_down_shexp"),
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
        "n_group": file.get("expert_group_count") or 1,
        "topk_group": file.get("expert_group_used_count") or 1,
    }


HYBRID_ARCHITECTURES = {
    "gpt-oss": Architecture(_gpt_oss, transposes_experts=True),
    "nemotron_h": Architecture(_nemotron_h),
    "nemotron_h_moe": Architecture(_nemotron_h),
    "granitehybrid": Architecture(_granite_with_parts, interleaves_rope=True),
    "granitemoe": Architecture(_granite_with_parts, interleaves_rope=True),
    "deepseek2": Architecture(latent_attention_fields),
    "glm4moe": Architecture(glm4_moe_fields),
    "lfm2": Architecture(lfm2_fields),
    "lfm2moe": Architecture(lfm2_moe_fields),
    "lfm3": Architecture(lfm3_fields),
    "qwen4exp": Architecture(qwen4_fields, norm_offset=1.0, tiles_value_heads=True),
    "qwen3vlmoe": Architecture(qwen3_vl_fields),
    "qwen35": Architecture(qwen3_5_fields, norm_offset=1.0, tiles_value_heads=True),
    "qwen35moe": Architecture(qwen3_5_fields, norm_offset=1.0, tiles_value_heads=True),
    "qwen3moe": Architecture(qwen3_moe_fields),
    "qwen3next": Architecture(qwen3_5_fields, norm_offset=1.0),
}
