"""The transformers config of each of Qwen's GGUF architectures that has experts, recurrent layers or images."""

from warmchat.models.weights.gguf.decoder import ConfigFields, decoder_fields, inputs_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.layer_types import attending_layers

SECTION_KEYS = ("rope.dimension_sections", "mrope_sections", "rope.mrope_section")  # the last two are Ollama's
NGRAM_TABLE = "per_layer_token_embd.weight"


def qwen3_moe_fields(file: GgufFile) -> ConfigFields:
    return decoder_fields(file, "qwen3_moe") | _experts(file) | {"norm_topk_prob": file.get("norm_top_k_prob", True)}


def qwen3_vl_fields(file: GgufFile) -> ConfigFields:
    if file.get("expert_count"):
        return _with_axes(file, "qwen3_vl_moe_text") | _experts(file)
    return _with_axes(file, "qwen3_vl_text")


def qwen3_5_fields(file: GgufFile) -> ConfigFields:
    """Qwen3-Next computes the same as Qwen3.5 with experts, and its converter has split the projections alike."""
    return _with_delta_nets(file, "qwen3_5_moe_text" if file.get("expert_count") else "qwen3_5_text")


def qwen4_fields(file: GgufFile) -> ConfigFields:
    """The file does not record the delta nets' gate. llama.cpp always runs a sigmoid."""
    fields = _with_delta_nets(file, "qwen4_moe_text")
    ratios = file.require("attention.compress_ratios")
    layers = zip(ratios, fields["layer_types"], strict=False)  # a prediction layer may follow
    ratio, *others = {ratio for ratio, kind in layers if kind == "full_attention"}
    if others or not ratio:
        raise ValueError("its attention layers differ in attention.compress_ratios, or lack an indexer")
    return (fields | _ngrams(file)) | {
        "output_gate_type": "sigmoid",
        "hc_count": file.require("hyper_connection.count"),
        "hc_lowrank": file.require("hyper_connection.low_rank"),
        "indexer_n_heads": file.require("attention.indexer.head_count"),
        "indexer_head_dim": file.require("attention.indexer.key_length"),
        "indexer_budget": file.require("attention.indexer.top_k"),
        "indexer_compress_ratio": ratio,
    }


def _ngrams(file: GgufFile) -> ConfigFields:
    """The file has the hash's constants and not their seed. They are given as the model's buffers."""
    if not (layers := file.get("ple.layers")):
        return {}
    length, heads = file.require("ple.ngram_size"), file.require("ple.heads_per_ngram")
    offsets, sizes = file.require("ple.head_offsets"), file.require("ple.head_vocab_sizes")
    rows, width = file.shape(NGRAM_TABLE)
    if len(layers) > 1 or len(file.require("ple.layer_multipliers")) != length:
        raise ValueError("it has the n-gram hash of one layer, which does not match its ple.layers or ple.ngram_size")
    if not all(0 <= offset < offset + size <= rows for offset, size in zip(offsets, sizes, strict=True)):
        raise ValueError(f"its ple.head_offsets and ple.head_vocab_sizes lie outside its {NGRAM_TABLE}")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ngram_size": length,
        "heads_per_ngram": heads,
        "ple_embed_dim": file.get("embedding_length_per_layer_input", width) * heads * (length - 1),
        "ple_conv_kernel_size": file.require("ple.conv_kernel"),
        "eos_token_id": file.require("ple.eos_token_id"),
        "ngram_vocab_size_base": sizes[0],  # the heads' sizes are the primes from this one on
        "make_ngram_vocab_size_divisible_by": rows,
    }


def _experts(file: GgufFile) -> ConfigFields:
    return {
        "num_experts": file.require("expert_count"),
        "num_experts_per_tok": file.require("expert_used_count"),
        "moe_intermediate_size": inputs_of(file, "ffn_down_exps"),
    }


def _with_axes(file: GgufFile, model_type: str) -> ConfigFields:
    """RoPE's frequencies are divided between three axes, which differ only inside an image."""
    fields = decoder_fields(file, model_type)
    if sections := next(filter(None, map(file.get, SECTION_KEYS)), None):
        fields["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    return fields


def _with_delta_nets(file: GgufFile, model_type: str) -> ConfigFields:
    fields, heads = _with_axes(file, model_type), file.require("ssm.time_step_rank")
    fields["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    if file.get("expert_count"):
        fields |= _experts(file) | {"shared_expert_intermediate_size": inputs_of(file, "ffn_down_shexp")}
    return (fields | attending_layers(file, "linear_attention")) | {
        "linear_conv_kernel_dim": file.require("ssm.conv_kernel"),
        "linear_num_key_heads": file.require("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": file.require("ssm.state_size"),
        "linear_value_head_dim": file.require("ssm.inner_size") // heads,
    }
