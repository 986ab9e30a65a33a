"""The keys that llama.cpp's converter derives from a config, beyond the usual sizes, for some architectures."""

SIGMOID = 2


def experts(count, used):
    return {"expert_count": count, "expert_used_count": used}


def grouped_experts(config):
    dense = getattr(config, "first_k_dense_replace", None) or config.mlp_layer_types.count("dense")
    return experts(config.n_routed_experts, config.num_experts_per_tok) | {
        "expert_group_count": config.n_group,
        "expert_group_used_count": config.topk_group,
        "expert_gating_func": SIGMOID,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_shared_count": config.n_shared_experts,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob,
        "leading_dense_block_count": dense,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def deepseek2(config):
    keys = grouped_experts(config) | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
        "attention.value_length": config.kv_lora_rank,
        "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
        "attention.value_length_mla": config.v_head_dim,
        "rope.dimension_count": config.qk_rope_head_dim,
    }
    if (rope := config.rope_parameters)["rope_type"] != "yarn":
        return keys
    return keys | {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": rope["factor"],
        "rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"],
    }


def gemma4(config):
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    layers = [config.per_layer_config[index] for index in range(len(slides))]
    sliding, full = (layers[slides.index(each)].head_dim for each in (True, False))
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, full),
        **dict.fromkeys((f"{key}_swa" for key in sizes), sliding),
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "embedding_length_per_layer_input": getattr(config, "hidden_size_per_layer_input", 0),
        "rope.freq_base": config.rope_parameters["full_attention"]["rope_theta"],
        "rope.freq_base_swa": config.rope_parameters["sliding_attention"]["rope_theta"],
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def qwen3moe(config):
    return experts(config.num_experts, config.num_experts_per_tok) | {
        "expert_feed_forward_length": config.moe_intermediate_size,
        "attention.value_length": config.head_dim,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }


def qwen35(config):
    rope = config.rope_parameters
    return {
        "attention.value_length": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(config.head_dim * rope["partial_rotary_factor"]),
        "rope.dimension_sections": [*rope["mrope_section"], 0],
        "ssm.conv_kernel": config.linear_conv_kernel_dim,
        "ssm.state_size": config.linear_key_head_dim,
        "ssm.group_count": config.linear_num_key_heads,
        "ssm.time_step_rank": config.linear_num_value_heads,
        "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
    }


def qwen4exp(config):
    """Without the n-gram hash's constants, which come from the model's buffers."""
    attends = [kind != "linear_attention" for kind in config.layer_types]
    shared = qwen3moe(config) | qwen35(config)
    return shared | {
        "expert_shared_feed_forward_length": config.shared_expert_intermediate_size,
        "attention.recurrent_layers": [not each for each in attends],
        "attention.compress_ratios": [config.indexer_compress_ratio * each for each in attends],
        "attention.indexer.head_count": config.indexer_n_heads,
        "attention.indexer.key_length": config.indexer_head_dim,
        "attention.indexer.top_k": config.indexer_budget,
        "hyper_connection.count": config.hc_count,
        "hyper_connection.low_rank": config.hc_lowrank,
        "ple.layers": [layer - 1 for layer in config.ple_layer_ids],
        "ple.ngram_size": config.ngram_size,
        "ple.heads_per_ngram": config.heads_per_ngram,
        "ple.conv_kernel": config.ple_conv_kernel_size,
        "ple.eos_token_id": config.eos_token_id,
        "embedding_length_per_layer_input": config.ple_embed_dim // config.heads_per_ngram // (config.ngram_size - 1),
    }


def ngram_hash(model):
    """The keys of the model's n-gram layer, if it has one."""
    for module in model.modules():
        if hasattr(module, "layer_multipliers"):
            return {
                "ple.layer_multipliers": module.layer_multipliers.numpy().astype("uint64"),
                "ple.head_offsets": module.ngram_heads_offsets.numpy().astype("uint64"),
                "ple.head_vocab_sizes": module.ngram_heads_vocab_sizes.numpy().astype("uint64"),
            }
    return {}
