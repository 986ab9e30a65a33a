"""The transformers config of each dense GGUF architecture that the fused runner covers.

transformers' own mapping lacks half of these. For the others it drops RoPE scaling, biases, soft caps and head sizes,
which gives wrong logits with no error. Where a file leaves a setting out, the default here is llama.cpp's.
"""

from warmchat.models.weights.gguf.decoder import Architecture, ConfigFields, decoder_fields, granite_multipliers
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.gemma4 import gemma4_fields
from warmchat.models.weights.gguf.hybrid_architectures import HYBRID_ARCHITECTURES
from warmchat.models.weights.gguf.layer_types import all_but_each, windows
from warmchat.models.weights.gguf.qwen import qwen3_vl_fields
from warmchat.models.weights.gguf.rope import DEFAULT_THETA, plain_rope, rope_parameters

# What tells Mistral 7B v0.1 and its fine-tunes from later versions and from Llama 3, which have another RoPE base.
MISTRAL_V01 = {"block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336, "attention.head_count_kv": 8}
MISTRAL_V01_WINDOW = 4096
PHI3_4K_WINDOW = 2047
MUSE_SCALES = ("blk.0.attn_q_norm.weight", "blk.0.attn_k_norm.weight")  # the same in every block


def _decoder(file: GgufFile, model_type: str) -> ConfigFields:
    if file.get("expert_count"):
        raise ValueError(f"it is a {file.architecture} model with experts, which transformers cannot read from GGUF")
    return decoder_fields(file, model_type)


def _biases(file: GgufFile) -> ConfigFields:
    has_attention_bias = any(f"blk.0.{name}.bias" in file.tensors for name in ("attn_q", "attn_qkv"))
    return {"attention_bias": has_attention_bias, "mlp_bias": "blk.0.ffn_up.bias" in file.tensors}


def _rope_by_layer_type(file: GgufFile, default_sliding_theta: float) -> ConfigFields:
    sliding = plain_rope(file.get("rope.freq_base_swa", default_sliding_theta))
    return {"rope_parameters": {"full_attention": rope_parameters(file), "sliding_attention": sliding}}


def _llama(file: GgufFile) -> ConfigFields:
    """Mistral's files have this architecture too. Converters do not record the sliding window of its first model."""
    has_its_sizes = all(file.get(key) == value for key, value in MISTRAL_V01.items())
    is_mistral_v01 = has_its_sizes and rope_parameters(file) == plain_rope(DEFAULT_THETA)
    if window := file.get("attention.sliding_window", MISTRAL_V01_WINDOW if is_mistral_v01 else None):
        return _decoder(file, "mistral") | {"sliding_window": window}
    return _decoder(file, "llama") | _biases(file)


def _mistral3(file: GgufFile) -> ConfigFields:
    if not (growth := file.get("attention.temperature_scale")):  # Mistral Small 3, whose text model is a plain Mistral
        return _llama(file)
    fields = _decoder(file, "ministral3")
    fields["rope_parameters"]["llama_4_scaling_beta"] = growth
    return fields


def _qwen2(file: GgufFile) -> ConfigFields:
    return _decoder(file, "qwen2")


def _qwen3(file: GgufFile) -> ConfigFields:
    return _decoder(file, "qwen3") | {"attention_bias": _biases(file)["attention_bias"]}


def _smollm3(file: GgufFile) -> ConfigFields:
    has_rope = file.get("attention.rope_pattern") or all_but_each(4, file)
    return _decoder(file, "smollm3") | _biases(file) | {"no_rope_layers": list(map(int, has_rope))}


def _granite(file: GgufFile) -> ConfigFields:
    """A Granite 4 with neither Mamba layers nor experts is stored as a Granite 3, and computes the same."""
    fields = _decoder(file, "granite") | _biases(file)
    if not file.get("rope.scaling.finetuned", True):  # llama.cpp uses this key as Granite's switch for RoPE
        raise ValueError("it is a Granite without RoPE, which transformers cannot read from GGUF")
    return fields | granite_multipliers(file, fields["head_dim"])


def _gemma(file: GgufFile, model_type: str, layers_of_27b: int) -> ConfigFields:
    """The file does not record the attention scale. Only in the 27B models does it not follow from the head size."""
    fields = _decoder(file, model_type)
    is_27b = fields["num_hidden_layers"] == layers_of_27b
    scalar = fields["hidden_size"] // fields["num_attention_heads"] if is_27b else fields["head_dim"]
    return fields | {"query_pre_attn_scalar": scalar}


def _gemma2(file: GgufFile) -> ConfigFields:
    soft_caps = {
        "attn_logit_softcapping": file.get("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0),
    }
    return _gemma(file, "gemma2", layers_of_27b=46) | windows(file, 2, default_window=4096) | soft_caps


def _gemma3(file: GgufFile) -> ConfigFields:
    fields = _gemma(file, "gemma3_text", layers_of_27b=62) | windows(file, 6)
    soft_cap = {"final_logit_softcapping": file.get("final_logit_softcapping") or None}
    return fields | _rope_by_layer_type(file, DEFAULT_THETA) | soft_cap


def _phi3(file: GgufFile) -> ConfigFields:
    """The earliest files do not record the window of the models with a 4k context. Later ones write 0 for none."""
    default_window = PHI3_4K_WINDOW if file.require("context_length") == 4096 else None
    return _decoder(file, "phi3") | {
        "sliding_window": file.get("attention.sliding_window", default_window) or None,
        "original_max_position_embeddings": file.get("rope.scaling.original_context_length")
        or file.require("context_length"),
    }


def _olmo2(file: GgufFile) -> ConfigFields:
    """OLMo 3's files have this architecture too, with a sliding window."""
    if not file.get("attention.sliding_window"):
        return _decoder(file, "olmo2")
    theta = file.get("rope.freq_base", DEFAULT_THETA)
    return _decoder(file, "olmo3") | windows(file, 4) | _rope_by_layer_type(file, theta)


def _muse_glimmer(file: GgufFile) -> ConfigFields:
    """Its heads' norms have no weights. The converter makes some up, to hold the scale of the queries."""
    query_scale, key_scale = map(file.read_floats, MUSE_SCALES)
    if (query_scale != query_scale[0]).any() or (key_scale != 1).any():
        raise ValueError("its heads' norms have weights, which transformers' muse_glimmer lacks")
    fields = _decoder(file, "muse_glimmer_text") | windows(file, 4)
    theta = fields["rope_parameters"]["rope_theta"]
    return fields | {
        "layer_rope_theta": [theta if kind == "sliding_attention" else 0 for kind in fields["layer_types"]],
        "qk_scale_factor": float(query_scale[0]),
        "output_multiplier": file.require("logit_scale"),
        "final_logit_softcapping": file.get("final_logit_softcapping", 30.0),
    }


ARCHITECTURES = HYBRID_ARCHITECTURES | {
    "gemma2": Architecture(_gemma2, norm_offset=1.0),
    "gemma3": Architecture(_gemma3, norm_offset=1.0),
    "gemma4": Architecture(gemma4_fields),
    "granite": Architecture(_granite, interleaves_rope=True),
    "llama": Architecture(_llama, interleaves_rope=True),
    "mistral3": Architecture(_mistral3, interleaves_rope=True),
    "muse-glimmer": Architecture(_muse_glimmer, interleaves_rope=True, norm_offset=1.0),
    "olmo2": Architecture(_olmo2),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(_qwen2),
    "qwen3": Architecture(_qwen3),
    "qwen3vl": Architecture(qwen3_vl_fields),
    "smollm3": Architecture(_smollm3, interleaves_rope=True),
}
