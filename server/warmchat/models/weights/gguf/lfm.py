"""The transformers config of Liquid's GGUF architectures, which mix short convolutions with attention."""

from warmchat.models.weights.gguf.decoder import ConfigFields, count_layers, decoder_fields, inputs_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.layer_types import attending_layers
from warmchat.models.weights.gguf.rope import LLAMA3_FACTORS, proportional_rope_by_layer_type


def lfm2_fields(file: GgufFile) -> ConfigFields:
    return _with_convolutions(file, "lfm2") | {"block_auto_adjust_ff_dim": False}


def lfm2_moe_fields(file: GgufFile) -> ConfigFields:
    layers = range(count_layers(file))
    return _with_convolutions(file, "lfm2_moe") | {
        "intermediate_size": inputs_of(file, "ffn_down") or inputs_of(file, "ffn_down_exps"),
        "num_dense_layers": sum(f"blk.{layer}.ffn_down.weight" in file.tensors for layer in layers),
        "num_experts": file.require("expert_count"),
        "num_experts_per_tok": file.require("expert_used_count"),
        "moe_intermediate_size": inputs_of(file, "ffn_down_exps"),
        "use_expert_bias": f"blk.{layers[-1]}.exp_probs_b.bias" in file.tensors,
        "routed_scaling_factor": file.get("expert_weights_scale") or 1.0,
    }


def lfm3_fields(file: GgufFile) -> ConfigFields:
    fields = _with_convolutions(file.without(LLAMA3_FACTORS), "lfm3")
    layers = zip(fields["layer_types"], file.require("attention.sliding_window_pattern"), strict=True)
    return fields | {
        "layer_types": ["sliding_attention" if slides else kind for kind, slides in layers],
        "sliding_window": file.require("attention.sliding_window"),
        "rope_parameters": proportional_rope_by_layer_type(file),
        "use_sandwich_norm": "blk.0.post_ffw_norm.weight" in file.tensors,
        "use_attention_gate": bool(inputs_of(file, "attn_gate")),
    }


def _with_convolutions(file: GgufFile, model_type: str) -> ConfigFields:
    fields = decoder_fields(file, model_type) | attending_layers(file, "conv")
    return fields | {"conv_L_cache": file.require("shortconv.l_cache"), "norm_eps": fields["rms_norm_eps"]}
