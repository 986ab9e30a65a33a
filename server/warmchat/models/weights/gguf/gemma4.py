"""The transformers config of a Gemma 4 GGUF, whose layers differ in their heads and in their RoPE."""

from warmchat.models.weights.gguf.decoder import ConfigFields, count_layers, decoder_fields, inputs_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.rope import LLAMA3_FACTORS, proportional_rope_by_layer_type

PROJECTOR_TYPE = "clip.vision.projector_type"  # a key of the projector's file, which is added to the model's
UNIFIED_PROJECTOR = "gemma4uv"


def gemma4_fields(file: GgufFile) -> ConfigFields:
    slides, kv_heads = file.require("attention.sliding_window_pattern"), file.require("attention.head_count_kv")
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(slides)
    full, last = slides.index(False), count_layers(file) - 1
    # What is common to all decoders is read as if every layer were like the first, with plain RoPE.
    plain = file.with_keys({"attention.head_count_kv": kv_heads[0]}).without(LLAMA3_FACTORS)
    # The 12B's text model computes the same as the others'. They differ in how they attend to an image.
    is_unified = file.metadata.get(PROJECTOR_TYPE) == UNIFIED_PROJECTOR
    fields = decoder_fields(plain, "gemma4_unified_text" if is_unified else "gemma4_text")
    per_layer_inputs = file.get("embedding_length_per_layer_input", 0)
    full_layer = {"head_dim": fields["head_dim"], "num_key_value_heads": kv_heads[full]}
    fields |= {
        "head_dim": file.require("attention.key_length_swa"),
        "per_layer_config": {layer: full_layer for layer, each in enumerate(slides) if not each},
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": file.require("attention.sliding_window"),
        "rope_parameters": proportional_rope_by_layer_type(file),
        "intermediate_size": inputs_of(file, "ffn_down"),
        "use_double_wide_mlp": file.shape(f"blk.{last}.ffn_down.weight")[-1] != inputs_of(file, "ffn_down"),
        "attention_k_eq_v": not any(f"blk.{full}.{name}.weight" in file.tensors for name in ("attn_v", "attn_qkv")),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": per_layer_inputs,
        "use_bidirectional_attention": None if per_layer_inputs else "vision",  # E2B and E4B are causal throughout
        "vocab_size_per_layer_input": fields["vocab_size"],
        "final_logit_softcapping": file.get("final_logit_softcapping") or None,
    }
    if not file.get("expert_count"):
        return fields
    return fields | {
        "enable_moe_block": True,
        "num_experts": file.require("expert_count"),
        "top_k_experts": file.require("expert_used_count"),
        "moe_intermediate_size": inputs_of(file, "ffn_down_exps"),
    }
