"""Writes tiny GGUF models with experts or recurrent layers, laid out as by llama.cpp's converter."""

import re

import gguf
import numpy as np
import torch

from tests.support import gguf_metadata as keys
from tests.support.gguf_files import WIDTHS, sizes_of, tokenizer_metadata, write_gguf
from tests.support.gguf_metadata import experts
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
    r"expert_bias": "exp_probs_b.bias",
}
NAMED_LIKE = {"lfm3": "lfm2", "muse-glimmer": "gemma3", "qwen4exp": "qwen35moe"}  # the `gguf` package lacks these
MIXERS = {"attn_hyper_connection": "hc_attn", "mlp_hyper_connection": "hc_ffn", "hyper_connection_mixer": "output_hc"}
RENAMED_IN = {
    "lfm3": {
        r"embedding_norm\.weight": "output_norm.weight",
        r"g_proj\.weight": "attn_gate.weight",
        r"post_operator_norm\.weight": "post_attention_norm.weight",
        r"post_ffn_norm\.weight": "post_ffw_norm.weight",
    },
    "muse-glimmer": {r"self_attn\.gate_proj\.weight": "attn_gate.weight"},
    "qwen4exp": {
        **{rf"{own}\.\w*(norm|down|up|inject)\w*\.weight": rf"{name}_\1.weight" for own, name in MIXERS.items()},
        r"ngram_embedding\.weight": "per_layer_token_embd.weight",
        r"ple\.(key|value|conv1d|norm_\w+)(_proj)?\.weight": r"ple_\1.weight",
        r"index_qk_proj\.weight": "indexer.{}_proj.weight",
        r"indexer\.(q|k)_layernorm\.weight": r"indexer.\1_norm.weight",
    },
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
AXES = {"rope.dimension_sections": [6, 5, 5, 0]}
LFM = {"shortconv.l_cache": 3, "rope.freq_base": 1e6, "attention.head_count_kv": [0, 2]}
LFM |= {"attention.layer_norm_rms_epsilon": 1e-5}
WINDOW = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]}
LATENT = {"num_key_value_heads": 8}

# The family, its architecture in llama.cpp, its metadata beyond the usual sizes, and changes to its config.
FAMILIES = {
    "qwen3_moe": ("qwen3moe", experts(6, 2), {}),
    "granitemoe": ("granitemoe", GRANITE | experts(5, 3), {}),
    "gpt_oss": (
        "gpt-oss",
        experts(5, 3) | {"attention.sliding_window": 16},
        {"swiglu_limit": 7.0, "rope_parameters": PLAIN_ROPE},
    ),
    "gemma4_text": ("gemma4", keys.gemma4, {}),
    "gemma4_text with experts": ("gemma4", lambda config: keys.gemma4(config) | experts(5, 2), {}),
    "gemma4_unified_text": ("gemma4", keys.gemma4, {}),
    "qwen3_vl_text": ("qwen3vl", AXES | {"n_deepstack_layers": 1}, {}),
    "qwen3_vl_moe_text": ("qwen3vlmoe", AXES | experts(6, 2), {}),
    "qwen4_moe_text": ("qwen4exp", keys.qwen4exp, {"ple_layer_ids": [3], "ple_embed_dim": 128, "seed": 7}),
    "deepseek_v3": ("deepseek2", keys.deepseek2, LATENT),
    "glm4_moe_lite": ("deepseek2", lambda config: keys.deepseek2(config) | {"tokenizer.ggml.pre": "glm4"}, LATENT),
    "glm4_moe": (
        "glm4moe",
        lambda config: keys.grouped_experts(config) | {"rope.dimension_count": 16, "attention.value_length": 32},
        {},
    ),
    "muse_glimmer_text": (
        "muse-glimmer",
        WINDOW | {"logit_scale": 0.3, "final_logit_softcapping": 0.5},
        {"output_multiplier": 0.3, "post_norm_eps": 1e-8, "attention_bias": False},
    ),
    "qwen3_5_text": ("qwen35", DELTA_NET, {"attention_bias": False}),
    "qwen3_5_moe_text": ("qwen35moe", DELTA_NET | experts(6, 2), {}),
    "qwen3_next": ("qwen3next", DELTA_NET | experts(6, 2), {"mlp_only_layers": []}),
    "lfm2": ("lfm2", LFM, {}),
    "lfm2_moe": (
        "lfm2moe",
        LFM | experts(6, 2) | {"expert_gating_func": keys.SIGMOID, "expert_feed_forward_length": 64,
                               "leading_dense_block_count": 1},
        {"routed_scaling_factor": 1.0},
    ),
    "lfm3": (
        "lfm3",
        LFM | WINDOW | {"shortconv.l_cache": 7, "rope.freq_base_swa": 1e4, "attention.head_count_kv": [0, 2, 2],
                        "attention.sliding_window_pattern": [False, True, False]},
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


def tiled(values, config, size, axis=0):
    """The last entries are value heads of `size`, which go from [key head, head of its group] to the reverse."""
    others, heads = values.tensor_split([values.shape[axis] - config.linear_num_value_heads * size], axis)
    heads = heads.unflatten(axis, (config.linear_num_key_heads, -1, size))
    return torch.cat([others, heads.transpose(axis, axis + 1).flatten(axis, axis + 2)], axis)


def converted(name, values, architecture, config):
    """Pairs of a name and a tensor."""
    if name.endswith("ssm_a"):
        values = -values.exp()
    if architecture.startswith(("qwen35", "qwen3next", "qwen4")) and "norm" in name and "ssm" not in name:
        values = values + 1
    if architecture == "muse-glimmer" and name.startswith("blk.") and "norm" in name:
        values = values + 1
    if architecture.startswith(("qwen35", "qwen4")) and (
        match := re.search(r"attn_qkv|attn_gate|ssm_(?!norm)\w+", name)
    ):
        size = 1 if match[0] in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta") else config.linear_value_head_dim
        values = tiled(values, config, size, axis=int(match[0] == "ssm_out"))
    if architecture.startswith(("granite", "muse")) and re.search(r"attn_[qk]\.", name):
        values = values.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)
    if architecture == "gpt-oss" and name.endswith("exps.weight"):
        values = values.mT
    if architecture == "qwen3next" and "ssm_in" in name:
        *qkv, gate = (part.flatten(0, 1) for part in values.unflatten(0, (2, -1)).split([32, 32, 128, 128], 1))
        return [(name.replace("ssm_in", "attn_qkv"), torch.cat(qkv)), (name.replace("ssm_in", "attn_gate"), gate)]
    if "attn_kv_b" in name:
        by_head = values.unflatten(0, (config.num_attention_heads, -1))
        keys, values = by_head.tensor_split([config.qk_nope_head_dim], 1)
        return [(name.replace("kv_b", "k_b"), keys.mT), (name.replace("kv_b", "v_b"), values)]
    if "indexer.{}" in name:
        return zip(map(name.format, "qk"), values.tensor_split([-config.indexer_head_dim]), strict=True)
    if "{}" in name:
        halves = (values[:, 0::2], values[:, 1::2]) if architecture == "gpt-oss" else values.chunk(2, -2)
        return zip(map(name.format, ("gate", "up")), halves, strict=True)
    return [(name, values.squeeze() if values.numel() > 1 else values)]


def tensors_of(model, architecture):
    """Under llama.cpp's names. The model may be on the meta device."""
    config, tensors = model.config, {}
    like = NAMED_LIKE.get(architecture, architecture)
    known_as = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
    names = gguf.get_tensor_name_map(known_as, config.num_hidden_layers)
    for own, values in model.state_dict().items():
        if not values.is_floating_point() or (
            own == "lm_head.weight" and getattr(config, "tie_word_embeddings", False)
        ):
            continue
        name = names.get_name(own.replace("model.", "backbone.") if "nemo" in like else own, (".weight", ".bias"))
        for pattern, renamed in (RENAMED | RENAMED_IN.get(architecture, {})).items():
            if match := re.search(f"{pattern}$", own):
                is_in_block = ".layers." in own and "token_embd" not in renamed
                name = f"blk.{own.split('.')[2]}." * is_in_block + match.expand(renamed)
        tensors |= dict(converted(name, values, architecture, config))
    return tensors | _made_up_tensors(config, architecture)


def _made_up_tensors(config, architecture):
    if architecture in ("gemma4", "lfm3"):
        pairs = config.per_layer_config[config.layer_types.index("full_attention")].head_dim // 2
        rotated = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
        return {"rope_freqs.weight": torch.tensor([1] * rotated + [1e30] * (pairs - rotated))}
    if architecture != "muse-glimmer":
        return {}
    return {
        f"blk.{layer}.attn_{part}_norm.weight": torch.full([config.head_dim], scale)
        for layer in range(config.num_hidden_layers)
        for part, scale in (("q", config.qk_scale_factor), ("k", 1.0))
    }


def metadata_of(model, own):
    """`own` is the architecture's metadata beyond the usual sizes, or a function of the config that gives it."""
    config = model.config
    sizes = sizes_of(config.per_layer_config[0] if config.model_type.startswith("gemma4") else config)
    return sizes | (own(config) if callable(own) else own) | keys.ngram_hash(model)


def joined(tensors, whole, *parts, join=np.concatenate):
    """Wherever a block has all these parts, such as `attn_q`, they become one tensor."""
    for first in [name for name in tensors if f".{parts[0]}." in name]:
        names = [first.replace(parts[0], part) for part in parts]
        if all(name in tensors for name in names):
            tensors[first.replace(parts[0], whole)] = join([tensors.pop(name) for name in names])
    assert any(f".{whole}." in name for name in tensors)
    return tensors


def save_hybrid(path, family, change=lambda tensors: tensors, *, named=None, metadata=(), config=()):
    """`named` is the architecture that the file declares, if not llama.cpp's for this family."""
    architecture, own, changes = FAMILIES[family]
    model = save_tiny_model(path.parent.parent / "source", family, **WIDTHS | changes | dict(config))
    tensors = {name: values.contiguous().numpy() for name, values in tensors_of(model, architecture).items()}
    metadata = tokenizer_metadata(byte_level()) | metadata_of(model, own) | dict(metadata)
    write_gguf(path, named or architecture, metadata, change(tensors))
    return model
