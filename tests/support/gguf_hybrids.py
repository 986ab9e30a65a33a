"""Writes tiny GGUF models with experts or recurrent layers, laid out as by llama.cpp's converter."""

import re

import gguf
import numpy as np
import torch

from tests.support.gguf_files import WIDTHS, sizes_of, tokenizer_metadata, write_gguf
from tests.support.models import PLAIN_ROPE, save_tiny_model
from tests.support.tokenizers import byte_level

RENAMED = {
    r"dt_bias": "ssm_dt.bias",
    r"router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"per_expert_scale": "ffn_down_exps.scale",
    r"e_score_correction_bias": "exp_probs_b.bias",
    r"layer_scalar": "layer_output_scale.weight",
    r"sinks": "attn_sinks.weight",
    r"experts\.gate_up_proj": "ffn_{}_exps.weight",
    r"experts\.gate_up_proj_bias": "ffn_{}_exps.bias",
    r"experts\.up_proj": "ffn_up_exps.weight",
    r"experts\.down_proj": "ffn_down_exps.weight",
    r"experts\.down_proj_bias": "ffn_down_exps.bias",
    r"input_linear\.weight": "ffn_{}_shexp.weight",
}
DELTA_NET = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 256,
    "rope.dimension_count": 32,
}
MAMBA = {"ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 4}
GRANITE = {"embedding_scale": 3.0, "residual_scale": 0.4, "logit_scale": 2.0, "attention.scale": 0.1}
GEMMA = {
    "attention.sliding_window": 16,
    "attention.sliding_window_pattern": [True, False] * 2,
    "attention.key_length": 64,
    "attention.key_length_swa": 32,
    "rope.freq_base": 1e6,
    "final_logit_softcapping": 3.0,
}


def experts(count, used):
    return {"expert_count": count, "expert_used_count": used}


# The family, its architecture in llama.cpp, its metadata beyond the usual sizes, and changes to its config.
FAMILIES = {
    "qwen3_moe": ("qwen3moe", experts(6, 2), {}),
    "granitemoe": ("granitemoe", GRANITE | experts(5, 3), {}),
    "gpt_oss": (
        "gpt-oss",
        experts(5, 3) | {"attention.sliding_window": 16},
        {"swiglu_limit": 7.0, "rope_parameters": PLAIN_ROPE},
    ),
    "gemma4_text": ("gemma4", GEMMA | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 64}, {}),
    "gemma4_text with experts": ("gemma4", GEMMA | experts(5, 2) | {"attention.head_count_kv": [2, 1] * 2}, {}),
    "qwen3_5_text": ("qwen35", DELTA_NET, {"attention_bias": False}),
    "qwen3_5_moe_text": ("qwen35moe", DELTA_NET | experts(6, 2), {}),
    "qwen3_next": ("qwen3next", DELTA_NET | experts(6, 2), {"mlp_only_layers": []}),
    "lfm2": (
        "lfm2",
        {"shortconv.l_cache": 3, "rope.freq_base": 1e6, "attention.head_count_kv": [0, 2],
         "attention.layer_norm_rms_epsilon": 1e-5},
        {},
    ),
    "granitemoehybrid with experts": (
        "granitehybrid",
        GRANITE | MAMBA | experts(5, 3) | {"ssm.inner_size": 512, "rope.scaling.finetuned": False},
        {},
    ),
    "nemotron_h": (
        "nemotron_h_moe",
        MAMBA | experts(8, 2) | {"ssm.inner_size": 128, "attention.layer_norm_epsilon": 1e-5,
                                 "expert_weights_norm": True, "expert_weights_scale": 2.5},
        {},
    ),
}  # fmt: skip


def tiled(values, size, axis=0):
    """The last 4 * size entries are four value heads, which go from [key head, head of its group] to the reverse."""
    others, heads = values.tensor_split([values.shape[axis] - 4 * size], axis)
    return torch.cat(
        [others, heads.unflatten(axis, (2, 2, size)).transpose(axis, axis + 1).flatten(axis, axis + 2)], axis
    )


def converted(name, values, architecture):
    """Pairs of a name and a tensor."""
    if name.endswith("ssm_a"):
        values = -values.exp()
    if architecture.startswith(("qwen35", "qwen3next")) and name.endswith("norm.weight") and "ssm" not in name:
        values = values + 1
    if architecture.startswith("qwen35") and (match := re.search(r"attn_qkv|attn_gate|ssm_(?!norm)\w+", name)):
        size = 1 if match[0] in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else 64
        values = tiled(values, size, axis=int(match[0] == "ssm_out"))
    if architecture.startswith("granite") and re.search(r"attn_[qk]\.", name):
        values = values.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
    if architecture == "gpt-oss" and name.endswith("exps.weight"):
        values = values.mT
    if architecture == "qwen3next" and "ssm_in" in name:
        *qkv, gate = (part.flatten(0, 1) for part in values.unflatten(0, (2, -1)).split([32, 32, 128, 128], 1))
        return [(name.replace("ssm_in", "attn_qkv"), torch.cat(qkv)), (name.replace("ssm_in", "attn_gate"), gate)]
    if "{}" in name:
        halves = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, -2)
        return zip(map(name.format, ("gate", "up")), halves, strict=True)
    return [(name, values.squeeze() if values.numel() > 1 else values)]


def save_hybrid(path, family, change=lambda tensors: tensors, *, named=None, metadata=(), config=()):
    """`named` is the architecture that the file declares, if not llama.cpp's for this family."""
    architecture, usual, changes = FAMILIES[family]
    metadata, changes = usual | dict(metadata), changes | dict(config)
    model = save_tiny_model(path.parent.parent / "source", family, **WIDTHS | changes)
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(known_as, model.config.num_hidden_layers), {}
    for own, values in model.state_dict().items():
        name = names.get_name(own.replace("model.", "backbone.") if "nemo" in family else own, (".weight", ".bias"))
        for pattern, renamed in RENAMED.items():
            if re.search(f"{pattern}$", own):
                name = f"blk.{own.split('.')[2]}.{renamed}"
        tensors |= {name: part.contiguous().numpy() for name, part in converted(name, values, architecture)}
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = np.float32([1] * 8 + [1e30] * 24)
    config = model.config.per_layer_config[0] if architecture == "gemma4" else model.config
    metadata = sizes_of(config) | tokenizer_metadata(byte_level()) | metadata
    write_gguf(path, named or architecture, metadata, change(tensors))
    return model
