"""Translates a file that Ollama's converters wrote into the form that llama.cpp's converter gives the same model.

Ollama has its own names for some architectures, keys and tensors, and leaves out settings that its engine supplied.
A file does not say who wrote it, so each step here is set off by something that llama.cpp's converter never writes.
"""

import re
from dataclasses import replace
from typing import Any

from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.rope import LONG_FACTORS

ARCHITECTURE_NAMES = {"glm4moelite": "deepseek2", "gptoss": "gpt-oss", "olmo3": "olmo2"}
ALTERNATING_EXPERTS = "ffn_gate_up_alternating_exps"  # our name: llama.cpp's `ffn_gate_up_exps` has the gates first
KEY_NAMES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
DELTA_NET_TENSORS = {r"\.ssm_dt$": ".ssm_dt.bias"}
TENSOR_NAMES = {  # for each architecture, a pattern and what replaces it
    "gemma4": {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale"},
    "gptoss": {
        r"\.ffn_gate_up_exps\.": f".{ALTERNATING_EXPERTS}.",
        r"\.attn_out\.": ".attn_output.",
        r"\.attn_sinks$": ".attn_sinks.weight",
        r"\.ffn_norm\.": ".post_attention_norm.",
    },
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), DELTA_NET_TENSORS),
}
# The vision and audio encoders, their projector and the draft head, which llama.cpp keeps in files of their own.
BUNDLED_PARTS = ("v.", "a.", "mm.", "model.vision_tower.", "mtp.")
GEMMA3_SCALED_LAYER_COUNTS = (34, 48, 62)  # of the 4B, 12B and 27B models
GPT_OSS_ORIGINAL_CONTEXT = 4096
PRE_TOKENIZER = "tokenizer.ggml.pre"
# Ollama gives Llama 3's name to any pre-tokenizer with its pattern, but that name also means that a text starts with
# BOS. It gives Qwen3.5's name to Qwen3-Next's.
PRE_TOKENIZER_NAMES = {("olmo2", "llama-bpe"): "dbrx", ("phi3", "llama-bpe"): "dbrx", ("qwen3next", "qwen35"): "qwen2"}


def translate_ollama(file: GgufFile) -> GgufFile:
    """Any other file keeps its content."""
    architecture = _architecture(file)
    keys = {KEY_NAMES.get(key, key): file.get(key) for key in file.own_keys} | _missing_settings(file)
    keys.pop("ssm.v_head_reordered", None)  # the architecture now says it
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{file.architecture}.")}
    metadata |= {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    metadata["general.architecture"] = architecture
    if file.architecture == "glm4moelite":
        metadata[PRE_TOKENIZER] = "glm4"
    corrected = PRE_TOKENIZER_NAMES.get((architecture, str(metadata.get(PRE_TOKENIZER))))
    if corrected and "tokenizer.ggml.scores" in metadata:  # only Ollama gives scores to a byte-level vocabulary
        metadata[PRE_TOKENIZER] = corrected
    tensors = {
        _tensor_name(file.architecture, name): entry
        for name, entry in file.tensors.items()
        if not name.startswith(BUNDLED_PARTS)
    }
    has_vision_tower = any(name.startswith("v.") for name in file.tensors)
    return replace(file, metadata=metadata, tensors=tensors, has_vision_tower=has_vision_tower)


def _architecture(file: GgufFile) -> str:
    """Qwen3-Next and Qwen3.5 differ in the order of their value heads, and Ollama has stored each as the other."""
    if file.architecture == "nemotron_h_omni":  # its text model, once the towers are left out
        return "nemotron_h_moe" if file.get("expert_count") else "nemotron_h"
    if file.architecture not in ("qwen35", "qwen35moe", "qwen3next"):
        return ARCHITECTURE_NAMES.get(file.architecture, file.architecture)
    has_qwen3next_projection = "blk.0.ssm_ba.weight" in file.tensors
    if not file.get("ssm.v_head_reordered", file.architecture != "qwen3next" and not has_qwen3next_projection):
        return "qwen3next"
    return "qwen35moe" if file.get("expert_count") else "qwen35"


def _missing_settings(file: GgufFile) -> dict[str, Any]:
    """Keys to add or replace, under llama.cpp's names. None removes a key."""
    if file.architecture == "gemma3" and (file.get("rope.local.freq_base") or not file.get("rope.freq_base")):
        return _gemma3_settings(file)
    if file.architecture == "gptoss":
        original = file.get("rope.scaling.original_context_length") or GPT_OSS_ORIGINAL_CONTEXT
        return {  # the last two are 0 in a file that was made from transformers' layout
            "rope.scaling.type": file.get("rope.scaling.type", "yarn"),
            "rope.scaling.original_context_length": original,
            "rope.scaling.factor": file.get("rope.scaling.factor") or file.get("context_length", 0) / original,
        }
    if file.architecture == "qwen3vlmoe":
        return {"norm_top_k_prob": None}  # false if the config omitted it, though this family always normalises
    if file.architecture == "llama" and file.get("attention.head_dim"):
        return {"rope.dimension_count": None}  # it is the width divided by the heads, even if a head has another size
    if file.architecture == "phi3" and LONG_FACTORS in file.tensors:
        return {"rope.dimension_count": 2 * file.shape(LONG_FACTORS)[0]}  # likewise, though Phi-4-mini rotates less
    return {}


def _gemma3_settings(file: GgufFile) -> dict[str, Any]:
    settings = {
        "attention.layer_norm_rms_epsilon": file.get("attention.layer_norm_rms_epsilon", 1e-6),
        "attention.key_length": file.get("attention.key_length", 256),
        "rope.freq_base": file.get("rope.global.freq_base") or file.get("rope.freq_base", 1e6),
    }
    if not 0 < file.get("attention.sliding_window", 0) < file.require("context_length"):
        return settings  # it is another maker's model with Gemma 3's layers
    if file.get("final_logit_softcapping") == 30:  # Gemma 2's cap, which the converter filled in where there was none
        settings["final_logit_softcapping"] = None
    if file.get("block_count") in GEMMA3_SCALED_LAYER_COUNTS and not file.get("rope.scaling.factor"):
        settings |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return settings


def _tensor_name(architecture: str, name: str) -> str:
    for pattern, replacement in TENSOR_NAMES.get(architecture, {}).items():
        name = re.sub(pattern, replacement, name)
    return name
