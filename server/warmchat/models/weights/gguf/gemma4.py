"""The transformers config of a Gemma 4 GGUF, whose layers differ in their heads and in their RoPE."""

from dataclasses import replace

from warmchat.models.weights.gguf.decoder import ConfigFields, count_layers, decoder_fields, inputs_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.rope import DEFAULT_THETA, LLAMA3_FACTORS, plain_rope

PROJECTOR_TYPE = "clip.vision.projector_type"  # a key of the projector's file, which is added to the model's


def gemma4_fields(file: GgufFile) -> ConfigFields:
    slides, kv_heads = file.require("attention.sliding_window_pattern"), file.require("attention.head_count_kv")
    kv_heads = kv_heads if isinstance(kv_heads, list) else [kv_heads] * len(slides)
    full, last = slides.index(False), count_layers(file) - 1
    # What is common to all decoders is read as if every layer were like the first, with plain RoPE.
    plain = replace(
        file,
        metadata=file.metadata | {f"{file.architecture}.attention.head_count_kv": kv_heads[0]},
        tensors={name: entry for name, entry in file.tensors.items() if name != LLAMA3_FACTORS},
    )
    fields = decoder_fields(plain, "gemma4_text")
    rotated_share = float((file.read_floats(LLAMA3_FACTORS) == 1).mean())  # the other frequencies are divided away
    proportional = fields["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": rotated_share}
    sliding = plain_rope(file.get("rope.freq_base_swa", DEFAULT_THETA))
    full_layer = {"head_dim": fields["head_dim"], "num_key_value_heads": kv_heads[full]}
    fields |= {
        "head_dim": file.require("attention.key_length_swa"),
        "per_layer_config": {layer: full_layer for layer, each in enumerate(slides) if not each},
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": file.require("attention.sliding_window"),
        "rope_parameters": {"full_attention": proportional, "sliding_attention": sliding},
        "intermediate_size": inputs_of(file, "ffn_down"),
        "use_double_wide_mlp": file.shape(f"blk.{last}.ffn_down.weight")[-1] != inputs_of(file, "ffn_down"),
        "attention_k_eq_v": f"blk.{full}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", 0),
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
