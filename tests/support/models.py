"""Tiny random models of real architectures."""

import copy

import torch
from transformers import AutoConfig

from tests.support.tokenizers import byte_level, for_transformers
from warmchat.cache.types import StatePlan
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.reference.text_only import causal_lm_class
from warmchat.runners.choice import AS_STORED, RunnerChoice, best_choice
from warmchat.runners.cpu.loading import load_fused_runner
from warmchat.runners.interface import Segment
from warmchat.runners.selection import select_runner

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 340
CONTEXT = 1024
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 3,
    "pad_token_id": 0,
    # Large enough for attention to be sharp, so that a wrong position or mask shows.
    "initializer_range": 0.1,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 16,
    "long_factor": [3.0] * 16,
    "original_max_position_embeddings": 32,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 32}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
AXES = PLAIN_ROPE | {"mrope_section": [8, 5, 3]}
BOTH_LAYER_TYPES = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **BOTH_LAYER_TYPES}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0, "attention_multiplier": 0.1}
DENSE_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 256, **GRANITE}


def rope_by_layer_type(full):
    return {"rope_parameters": {"sliding_attention": PLAIN_ROPE, "full_attention": full}}


# A tiny config for each family that has a `ModelSpec`, as "MODEL_TYPE" or "MODEL_TYPE VARIANT".
FAMILIES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "llama biased": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "num_attention_heads": 6},
    "mistral": {"sliding_window": 16, "num_key_value_heads": 1},
    "ministral3": {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **BOTH_LAYER_TYPES},
    "granite": GRANITE,
    "granitemoehybrid": {"position_embedding_type": "rope", **DENSE_GRANITE_4},
    "granitemoehybrid without RoPE": {"position_embedding_type": "nope", **DENSE_GRANITE_4},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, **GEMMA},
    "gemma3_text": GEMMA | rope_by_layer_type(LINEAR_ROPE),
    "phi3": {"hidden_size": 192, "num_attention_heads": 2, "sliding_window": 20},
    "phi3 with LongRoPE": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "phi3 partly rotated": {"num_attention_heads": 1, "num_key_value_heads": 1, "partial_rotary_factor": 0.75},
    "olmo2": {},
    "olmo3": BOTH_LAYER_TYPES | rope_by_layer_type(YARN),
    "phi3 with heads of 80": {"hidden_size": 320, "num_key_value_heads": 1, "partial_rotary_factor": 0.6},
    "qwen3 with heads of 48": {"head_dim": 48, "num_key_value_heads": 1},
    "qwen3_vl_text": {"head_dim": 32, "rope_parameters": AXES},
}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GRANITE_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.5},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
SPARSE_DELTA_NET = DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}
MAMBA = {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 32}
MAMBA |= {"mamba_chunk_size": 32}
GEMMA_4_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 16,
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
}
GEMMA_4 = GEMMA_4_LAYERS | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCABULARY}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 64}
NEMOTRON = {
    "num_hidden_layers": 4,
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "n_groups": 2,
    "ssm_state_size": 32,
    "chunk_size": 32,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
LATENT = {"kv_lora_rank": 128, "q_lora_rank": 64, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 96}
LATENT |= {"num_key_value_heads": 4}
GROUPED_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
GROUPED_EXPERTS |= {"moe_intermediate_size": 64, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
ONE_DENSE = {"first_k_dense_replace": 1}
QWEN_4 = DELTA_NET | {"hc_count": 3, "hc_lowrank": 64, "rope_parameters": AXES | {"partial_rotary_factor": 0.5}}
QWEN_4 |= {"indexer_n_heads": 12, "indexer_head_dim": 48, "indexer_budget": 40, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 64, "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
NGRAMS |= {"split_ngram_parts": 4, "indexer_kv_heads": 1}
LFM_3 = {"num_hidden_layers": 3, "layer_types": ["conv", "sliding_attention", "full_attention"], "sliding_window": 16}
# Likewise, the families that are not dense: those without recurrent layers, and those with them.
MIXTURES = {
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_moe partly dense": QWEN_EXPERTS | {"mlp_only_layers": [0]},
    "granitemoe": GRANITE | GRANITE_EXPERTS,
    "gpt_oss": {"head_dim": 32, "sliding_window": 16, "swiglu_limit": 1.5, **GRANITE_EXPERTS},
    "gemma4_text": GEMMA_4
    | {"hidden_size_per_layer_input": 64, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text with experts": GEMMA_4 | GEMMA_EXPERTS | KEYS_AS_VALUES,
    "gemma4_unified_text": GEMMA_4_LAYERS | KEYS_AS_VALUES,
    "qwen3_vl_moe_text": QWEN_EXPERTS | {"rope_parameters": AXES, "moe_intermediate_size": 192},
    "glm4_moe_lite": LATENT | GROUPED_EXPERTS | {"n_group": 1, "topk_group": 1},
    "deepseek_v3": LATENT
    | GROUPED_EXPERTS
    | ONE_DENSE
    | {"rope_parameters": YARN | {"mscale_all_dim": 1.0, "mscale": 1.0}},
    "deepseek_v3 with whole queries": LATENT
    | ONE_DENSE
    | GROUPED_EXPERTS
    | {"q_lora_rank": None, "rope_interleave": False, "qk_rope_head_dim": 16, "attention_bias": True},
    "glm4_moe": GROUPED_EXPERTS | ONE_DENSE | {"head_dim": 32, "use_qk_norm": True, "attention_bias": True},
    "muse_glimmer_text": BOTH_LAYER_TYPES
    | {
        "head_dim": 32,
        "qk_scale_factor": 1.5,
        "final_logit_softcapping": 0.5,
        "post_norm_eps": 0.1,
        "attention_bias": True,
    },
}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET | {"attention_bias": True},
    "qwen3_5_moe_text": SPARSE_DELTA_NET,
    "qwen3_next": SPARSE_DELTA_NET | {"mlp_only_layers": [1]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2 biased": {"layer_types": ["full_attention", "conv"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
    "granitemoehybrid with Mamba": DENSE_GRANITE_4 | MAMBA | {"mamba_proj_bias": True},
    "granitemoehybrid with experts": DENSE_GRANITE_4 | MAMBA | GRANITE_EXPERTS,
    "nemotron_h": NEMOTRON,
    "nemotron_h with heads of 80": NEMOTRON | {"mamba_head_dim": 80, "n_groups": 4, "n_group": 2, "ssm_state_size": 48},
    "qwen4_text": QWEN_4 | {"indexer_budget": 320, "indexer_compress_ratio": 2, "linear_value_head_dim": 48},
    "qwen4_moe_text": SPARSE_DELTA_NET | QWEN_4 | NGRAMS | {"output_gate_type": "sigmoid"},
    "qwen4_exp_text": SPARSE_DELTA_NET | QWEN_4 | NGRAMS | {"ngram_size": 2, "norm_topk_prob": False},
    "lfm2_moe": QWEN_EXPERTS
    | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": LFM_3 | {"head_dim": 32},
}
# Between them these have every kind of layer. Long scenarios run on them, and the rest are compared with transformers.
REPRESENTATIVES = [
    "llama",
    "gemma2",  # a window, soft caps, and norms on both sides of a block
    "phi3 with LongRoPE",  # joined projections, and two RoPE variants
    "gpt_oss",  # sinks, and experts with biases
    "gemma4_text",  # shared KV, normed heads of two sizes, and embeddings for each layer
    "qwen3_5_moe_text",  # a delta net, gated attention and a shared expert
    "nemotron_h",  # Mamba, and layers with one block
    "lfm2",  # a short convolution
    "glm4_moe_lite",  # latent attention
    "qwen4_moe_text",  # several streams, an indexer and n-grams
]
ARCHITECTURES = FAMILIES | MIXTURES | HYBRIDS
ARCHITECTURES |= {
    "mamba2": {"num_heads": 4, "head_dim": 64, "n_groups": 1, "state_size": 16, "chunk_size": 32},
    "gpt2": {},
    "bloom": {},
    "starcoder2": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 32},
}


STARTING_AS_ZEROS = ("_proj_bias", "ple.conv1d.weight")


def tiny_config(architecture, **changes):
    fields = copy.deepcopy(SIZES | ARCHITECTURES[architecture] | changes)
    return AutoConfig.for_model(architecture.split()[0], **fields)


def save_tiny_model(folder, architecture, **changes):
    """Write a checkpoint with a tokenizer, and return the model as transformers runs it."""
    torch.manual_seed(0)
    config = tiny_config(architecture, **changes)
    model = causal_lm_class(config).from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            # Biases and gains start as zeros and ones, which would hide their loss.
            if parameter.is_floating_point() and (parameter.ndim == 1 or name.endswith(STARTING_AS_ZEROS)):
                parameter += torch.randn_like(parameter) * 0.2
            if architecture.startswith("gemma4") and name.endswith("q_norm.weight"):  # it has no other attention scale
                parameter *= len(parameter) ** -0.5
    model.save_pretrained(folder)
    for_transformers(byte_level(VOCABULARY)).save_pretrained(folder)
    return model


def open_runner(path, precision="auto", threads=2, device="cpu"):
    """`path` is a folder or a GGUF file."""
    checkpoint = Checkpoint(path.name, path)
    if not path.is_dir():
        from warmchat.models.files.locate import find_checkpoint  # here, as the GPU tests must run without `gguf`

        checkpoint = find_checkpoint(str(path), lambda *_: None)
    choice = best_choice(checkpoint, device, precision)
    return select_runner(choice, threads=threads, cache_dir=checkpoint.folder / "cache", progress=lambda *_: None)


def logits_of(runner, tokens):
    """A row for each token, from one step of a paged runner."""
    runner.open_cache(256 * runner.token_bytes + 4 * runner.state_bytes)
    variant = runner.rope_variant(len(tokens))
    return runner.submit([Segment(tokens, 0, range(8), len(tokens), variant, states=StatePlan(0, {}))]).collect()


def open_as_stored(checkpoint, threads=2, has_int8_kv=False):
    """The fused runner with nothing quantised on the way, so that it can be held to a tight tolerance."""
    choice = RunnerChoice(checkpoint, AS_STORED, has_int8_kv=has_int8_kv)
    return load_fused_runner(choice, threads, checkpoint.folder / "cache", lambda *_: None)


def open_unquantised(folder):
    return open_as_stored(Checkpoint(folder.name, folder))
