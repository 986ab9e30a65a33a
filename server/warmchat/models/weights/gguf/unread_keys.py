"""Refuses a file with a setting that building its config did not read, unless that is known to change nothing.

A setting that is passed over gives a model that runs, and is fluently wrong.
"""

from typing import Any

from warmchat.models.weights.gguf.file import GgufFile

# The tensors' names and shapes say the same, and each of those is checked.
SIZES = (
    *("context_length", "embedding_length", "feed_forward_length", "vocab_size", "tensor_data_layout"),
    *("attention.head_count", "attention.head_count_kv", "attention.head_dim"),
    *("attention.key_length", "attention.value_length", "attention.value_length_swa"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count", "moe_latent_size"),
    *("attention.key_length_mla", "attention.value_length_mla", "attention.q_lora_rank", "attention.kv_lora_rank"),
    *("leading_dense_block_count", "full_attention_interval", "attention.recurrent_layers", "use_parallel_residual"),
    *("ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
)
# Converters copy these from any config that has them. They are read where the model's kind of norm or RoPE uses them.
INAPPLICABLE = (
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    *("rope.scaling.finetuned", "rope.scaling.original_context_length"),
    *("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
    *("rope.scaling.yarn_log_multiplier", "rope.scaling.yarn_truncate"),
)
# These matter only for images and sound. For text, multimodal RoPE equals plain RoPE.
MEDIA = (
    *("rope.dimension_sections", "rope.section_order", "rope.mrope_section", "rope.mrope_interleaved"),
    *("mrope_sections", "mrope_interleaved", "deepstack_mapping", "spatial_merge_size", "mm_tokens_per_image"),
    *("image_token_id", "image_token_index", "vision_start_token_id", "vision_end_token_id"),
    *("n_deepstack_layers", "ple.image_token_id"),
)
MEDIA_PREFIXES = ("vision.", "audio.", "mm.")
HARMLESS = frozenset((*SIZES, *INAPPLICABLE, *MEDIA))

# The values at which a setting does nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.rope_pattern": (True,),
    "attention.scale": (0,),
    "attention.sliding_window": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "final_logit_softcapping": (0,),
    "nextn_predict_layers": (0,),
    "norm_top_k_prob": (True,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.factor": (0, 1),
    "rope.scaling.mscale": (1,),
    "rope.scaling.type": ("none", "linear", "longrope"),  # each needs a factor or tensors to have an effect
    "rope.scaling.yarn_ext_factor": (1,),
    "ssm.dt_b_c_rms": (False,),
}
UNSPECIFIED_GATING, SOFTMAX_GATING, SIGMOID_GATING = 0, 1, 2
SIGMOID_ROUTERS = ("deepseek2", "glm4moe", "lfm2moe", "nemotron_h", "nemotron_h_moe")
ROTATED_WEIGHTS = "prism."  # these keys say that the weights expect rotated activations, whatever the architecture


def check_all_read(file: GgufFile) -> None:
    """Call this once the config is built. Raises `ValueError`."""
    unread = [key for key in file.own_keys if key not in file.read_keys]
    refused = [f"{file.architecture}.{key}" for key in unread if not _is_harmless(file, key)]
    refused += [key for key in file.metadata if key.startswith(ROTATED_WEIGHTS)]
    if refused:
        raise ValueError(
            f"its setting {refused[0]!r:.80} is not supported, and ignoring it could give wrong answers: "
            "use the safetensors model that it was made from"
        )


def _is_harmless(file: GgufFile, key: str) -> bool:
    if key in HARMLESS or key.startswith(MEDIA_PREFIXES):
        return True
    if key.startswith("expert_") and not any("_exps." in name for name in file.tensors):
        return True
    value, neutral = file.get(key), _neutral_values(file, key)
    return all(each in neutral for each in (value if isinstance(value, list) else [value]))


def _neutral_values(file: GgufFile, key: str) -> tuple[Any, ...]:
    if key == "expert_gating_func":
        return (UNSPECIFIED_GATING, SIGMOID_GATING if file.architecture in SIGMOID_ROUTERS else SOFTMAX_GATING)
    if key == "rope.freq_base_swa":
        return (file.get("rope.freq_base"),)
    if key == "rope.dimension_count_swa":
        return (file.get("attention.key_length_swa"),)
    return NEUTRAL_VALUES.get(key, ())
