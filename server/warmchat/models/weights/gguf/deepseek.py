"""The transformers config of the GGUF architectures with DeepSeek-V3's experts: `deepseek2` and `glm4moe`."""

from warmchat.models.weights.gguf.decoder import ConfigFields, count_layers, decoder_fields, inputs_of
from warmchat.models.weights.gguf.file import GgufFile

# The layers and experts of DeepSeek-V3 and R1, and their groups, which older files and Ollama's do not record.
V3_SIZES, V3_GROUPS = (61, 256), (8, 4)
YARN_MULTIPLIER = 0.1  # the converter has multiplied `mscale_all_dim` by this


def latent_attention_fields(file: GgufFile) -> ConfigFields:
    """Converters disagree on what `key_length` and `head_count_kv` mean here, so the sizes come from the tensors."""
    heads, rotated = file.require("attention.head_count"), file.require("rope.dimension_count")
    is_glm = file.metadata.get("tokenizer.ggml.pre") == "glm4"  # nothing else tells GLM-4.7-Flash from DeepSeek-V3
    plain = file.with_keys({"attention.key_length": rotated, "attention.head_count_kv": heads})
    fields = decoder_fields(plain, "glm4_moe_lite" if is_glm else "deepseek_v3") | _experts(file)
    if scale := (rope := fields["rope_parameters"]).get("mscale_all_dim"):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(scale / YARN_MULTIPLIER, 6))
    if is_glm:
        dense = fields.pop("first_k_dense_replace")
        fields["mlp_layer_types"] = ["dense"] * dense + ["sparse"] * (count_layers(file) - dense)
    query_rank = inputs_of(file, "attn_q_b")
    queries = file.shape("blk.0.attn_q_b.weight" if query_rank else "blk.0.attn_q.weight")[0]
    return fields | {
        "q_lora_rank": query_rank or None,
        "kv_lora_rank": file.shape("blk.0.attn_kv_a_mqa.weight")[0] - rotated,
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": queries // heads - rotated,
        "v_head_dim": inputs_of(file, "attn_output") // heads,
        "rope_interleave": True,
    }


def glm4_moe_fields(file: GgufFile) -> ConfigFields:
    fields = decoder_fields(file, "glm4_moe") | _experts(file)
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    has_bias = any(f"blk.0.{name}.bias" in file.tensors for name in ("attn_q", "attn_qkv"))
    return fields | {"attention_bias": has_bias, "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors}


def _experts(file: GgufFile) -> ConfigFields:
    layers = count_layers(file)
    if f"blk.{layers - 1}.exp_probs_b.bias" not in file.tensors:
        raise ValueError(
            "it does not route its experts as DeepSeek-V3 does: use the safetensors model that it was made from"
        )
    experts, width = file.require("expert_count"), inputs_of(file, "ffn_down_exps")
    groups, used_groups = V3_GROUPS if (layers, experts) == V3_SIZES else (1, 1)
    return {
        "intermediate_size": inputs_of(file, "ffn_down") or width,
        "first_k_dense_replace": sum(f"blk.{layer}.ffn_down.weight" in file.tensors for layer in range(layers)),
        "n_routed_experts": experts,
        "num_experts_per_tok": file.require("expert_used_count"),
        "moe_intermediate_size": width,
        "n_shared_experts": inputs_of(file, "ffn_down_shexp") // width,
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "routed_scaling_factor": file.get("expert_weights_scale") or 1.0,
        "n_group": file.get("expert_group_count") or groups,
        "topk_group": file.get("expert_group_used_count") or used_groups,
    }
