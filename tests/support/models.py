"""Tiny random models of real architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizers import byte_level, for_transformers
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.selection import choose_runner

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
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3": {"head_dim": 64, "num_attention_heads": 6},
    "mistral": {"sliding_window": 16, "num_key_value_heads": 1},
    "gemma2": {"head_dim": 32, "sliding_window": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gemma3_text": {"head_dim": 32, "sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": {"head_dim": 32, "sliding_window": 16, "num_local_experts": 2, "num_experts_per_tok": 1},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
}


def _exact_in_int8(weights):
    """Weights that quantising leaves as they are, so that the fused runner can be held to a tight tolerance."""
    groups = weights.reshape(-1, 64)
    scales = (groups.abs().amax(1, keepdim=True) / 127).half().float().clamp(min=2**-14)
    return ((groups / scales).round() * scales).reshape(weights.shape)


def save_tiny_model(folder, architecture, **changes):
    """Write a checkpoint with a tokenizer, and return the model as transformers runs it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **SIZES | ARCHITECTURES[architecture] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # biases and gains start as zeros and ones, which would hide their loss
                parameter += torch.randn_like(parameter) * 0.2
            elif parameter.shape[-1] % 64 == 0:
                parameter.copy_(_exact_in_int8(parameter))
    model.save_pretrained(folder)
    for_transformers(byte_level(VOCABULARY)).save_pretrained(folder)
    return model


def open_runner(folder, precision="auto", threads=2, device="cpu"):
    return choose_runner(
        Checkpoint(folder.name, folder),
        device=device,
        precision=precision,
        context=CONTEXT,
        threads=threads,
        cache_dir=folder / "cache",
        progress=lambda *_: None,
    )
