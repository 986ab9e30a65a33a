"""The config fields that every GGUF decoder has. Where a file leaves a setting out, the default is llama.cpp's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from warmchat.models.spec.families import quirks_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.rope import rope_parameters

ConfigFields = dict[str, Any]


@dataclass(frozen=True)
class Architecture:
    config_fields: Callable[[GgufFile], ConfigFields]
    interleaves_rope: bool = False  # the rows of each query and key head are reordered, so that RoPE pairs neighbours
    norm_offset: float = 0.0  # the converter has added this to the weights of every norm but a recurrent mixer's
    tiles_value_heads: bool = False  # a delta net's heads lie as [head of its group, key head], and not the reverse
    transposes_experts: bool = False  # see `ExpertsSpec.is_transposed`, which holds of transformers and not of the file


def count_layers(file: GgufFile) -> int:
    """The last blocks may be for multi-token prediction, which `draft_heads/` reads."""
    layers: int = file.require("block_count") - file.get("nextn_predict_layers", 0)
    if layers > len(file.tensors):
        raise ValueError("its block_count is more than its tensors can fill")
    return layers


def inputs_of(file: GgufFile, matrix: str) -> int:
    """In the first layer that has this matrix, or 0. The metadata's widths are wrong or missing in some files."""
    names = (f"blk.{layer}.{matrix}.weight" for layer in range(count_layers(file)))
    return next((file.shape(name)[-1] for name in names if name in file.tensors), 0)


def decoder_fields(file: GgufFile, model_type: str) -> ConfigFields:
    if file.get("attention.causal") is False:
        raise ValueError("its attention is not causal, so it is an embedding model and cannot chat")
    heads, (vocabulary, hidden) = _where_attending(file, "attention.head_count"), file.shape("token_embd.weight")
    fields = {
        "model_type": model_type,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inputs_of(file, "ffn_down_exps") or inputs_of(file, "ffn_down"),
        "num_hidden_layers": count_layers(file),
        "num_attention_heads": heads,
        "num_key_value_heads": _where_attending(file, "attention.head_count_kv", heads),
        "head_dim": file.get("attention.key_length", hidden // heads),
        "max_position_embeddings": file.require("context_length"),
        "rms_norm_eps": file.require(_epsilon_key(file)),
        "rope_parameters": rope_parameters(file),
        "tie_word_embeddings": "output.weight" not in file.tensors,
    }
    if (rotated := file.get("rope.dimension_count", fields["head_dim"])) != fields["head_dim"]:
        if not quirks_of(model_type).allows_partial_rope:
            raise ValueError(f"its RoPE covers only part of each head, which transformers' {model_type} cannot do")
        fields["rope_parameters"]["partial_rotary_factor"] = rotated / fields["head_dim"]
    return fields


def _epsilon_key(file: GgufFile) -> str:
    """Nemotron-H's config names the epsilon of its RMS norms as a LayerNorm's, and some of its files do too."""
    usual = "attention.layer_norm_rms_epsilon"
    is_misnamed = file.architecture.startswith("nemotron_h") and file.get(usual) is None
    return "attention.layer_norm_epsilon" if is_misnamed else usual


def granite_multipliers(file: GgufFile, head_size: int) -> ConfigFields:
    return {
        "attention_multiplier": file.get("attention.scale") or head_size**-0.5,
        "embedding_multiplier": file.get("embedding_scale") or 1.0,
        "residual_multiplier": file.get("residual_scale") or 1.0,
        "logits_scaling": file.get("logit_scale") or 1.0,
    }


def _where_attending(file: GgufFile, key: str, default: int | None = None) -> int:
    """A value may be given for each layer, with 0 for a recurrent one."""
    value = file.get(key, default) or file.require(key)
    values = set(value) - {0} if isinstance(value, list) else {value}
    if len(values) != 1:
        raise ValueError(f"its layers differ in {key}, which transformers cannot read from GGUF")
    return int(values.pop())
