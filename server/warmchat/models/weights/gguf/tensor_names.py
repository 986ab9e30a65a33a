"""Gives the names of the GGUF tensors that each of transformers' parameters is made from."""

from typing import Any

from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

from warmchat.models.spec.families import quirks_of
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.ollama import ALTERNATING_EXPERTS
from warmchat.models.weights.gguf.qwen import NGRAM_TABLE

Choices = list[tuple[str, ...]]  # the sets of tensors that a parameter may be made from; a file has one of them

# For an architecture that the `gguf` package lacks, one that names most of its tensors alike.
NAMED_LIKE = {"lfm3": "lfm2", "muse-glimmer": "gemma3", "qwen4exp": "qwen35moe"}
MIXER_PARTS = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
# Tensors that are in no block, by the end of their parameter's name.
OUTSIDE_BLOCKS: dict[str, Choices] = {
    "model.embedding_norm.weight": [("output_norm.weight",), ("token_embd_norm.weight",)],
    "ngram_embedding.weight": [(NGRAM_TABLE,)],
    **{f"hyper_connection_mixer.{own}.weight": [(f"output_hc_{part}.weight",)] for own, part in MIXER_PARTS.items()},
}


def _stream_mixer(module: str, prefix: str) -> dict[str, Choices]:
    joined, parts = (f"{prefix}_down_inject.weight",), MIXER_PARTS | {"block_inject_weight": "inject"}
    return {
        f"{module}.{own}.weight": [*([joined] if part in ("down", "inject") else []), (f"{prefix}_{part}.weight",)]
        for own, part in parts.items()
    }


# Likewise, the tensors of a block that the package's name map misses.
IN_BLOCKS: dict[str, Choices] = {
    "experts.gate_up_proj": [
        ("ffn_gate_up_exps.weight",),
        (f"{ALTERNATING_EXPERTS}.weight",),
        ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    ],
    "experts.gate_up_proj_bias": [(f"{ALTERNATING_EXPERTS}.bias",), ("ffn_gate_exps.bias", "ffn_up_exps.bias")],
    "experts.up_proj": [("ffn_up_exps.weight",)],
    "experts.down_proj_bias": [("ffn_down_exps.bias",)],
    "e_score_correction_bias": [("exp_probs_b.bias",)],
    "router.scale": [("ffn_gate_inp.scale",)],
    "router.per_expert_scale": [("ffn_down_exps.scale",)],
    "layer_scalar": [("layer_output_scale.weight",)],
    "self_attn.sinks": [("attn_sinks.weight",)],
    "experts.down_proj": [("ffn_down_exps.weight",)],
    "block_sparse_moe.router.weight": [("ffn_gate_inp.weight",)],
    "shared_mlp.input_linear.weight": [
        ("ffn_gate.weight", "ffn_up.weight"),
        ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
    ],
    "shared_mlp.output_linear.weight": [("ffn_down.weight",), ("ffn_down_shexp.weight",)],
    "dt_bias": [("ssm_dt.bias",)],
    "linear_attn.in_proj_qkv.weight": [("ssm_in.weight",), ("attn_qkv_gate.weight",), ("attn_qkv.weight",)],
    "linear_attn.in_proj_z.weight": [("ssm_in.weight",), ("attn_qkv_gate.weight",), ("attn_gate.weight",)],
    "linear_attn.in_proj_b.weight": [("ssm_ba.weight",), ("ssm_beta_alpha.weight",), ("ssm_beta.weight",)],
    "linear_attn.in_proj_a.weight": [("ssm_ba.weight",), ("ssm_beta_alpha.weight",), ("ssm_alpha.weight",)],
    **{
        f".{part}_proj.{kind}": [(f"attn_qkv.{kind}",), (f"attn_{part}.{kind}",)]
        for part in "qkv"
        for kind in ("weight", "bias")
    },
    "self_attn.gate_proj.weight": [("attn_gate.weight",)],
    "self_attn.g_proj.weight": [("attn_gate.weight",)],
    "self_attn.kv_b_proj.weight": [("attn_kv_b.weight",), ("attn_k_b.weight", "attn_v_b.weight")],
    "feed_forward.expert_bias": [("exp_probs_b.bias",)],
    "post_operator_norm.weight": [("post_attention_norm.weight",)],
    "post_ffn_norm.weight": [("post_ffw_norm.weight",)],
    "indexer.index_qk_proj.weight": [("indexer.q_proj.weight", "indexer.k_proj.weight")],
    **{f"indexer.{part}_layernorm.weight": [(f"indexer.{part}_norm.weight",)] for part in "qk"},
    **{f"ple.{part}_proj.weight": [(f"ple_{part}.weight",)] for part in ("key", "value")},
    **{f"ple.{part}.weight": [(f"ple_{part}.weight",)] for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
    **_stream_mixer("attn_hyper_connection", "hc_attn"),
    **_stream_mixer("mlp_hyper_connection", "hc_ffn"),
}


class TensorNames:
    def __init__(self, file: GgufFile, config: Any) -> None:
        self._file, self._stored_prefix = file, quirks_of(config.model_type).stored_prefix
        like = NAMED_LIKE.get(file.architecture, file.architecture)
        known_as = next(key for key, name in MODEL_ARCH_NAMES.items() if name == like)
        self._names = get_tensor_name_map(known_as, config.num_hidden_layers)

    def sources(self, name: str) -> tuple[str, ...]:
        """If the file has none of the choices, the last, so that an error can name it."""
        for table in (OUTSIDE_BLOCKS, IN_BLOCKS):
            if choices := next((each for ending, each in table.items() if name.endswith(ending)), None):
                prefix = f"blk.{name.split('.')[2]}." if table is IN_BLOCKS else ""
                named = [tuple(prefix + tensor for tensor in choice) for choice in choices]
                return next((each for each in named if each[0] in self._file.tensors), named[-1])
        if self._stored_prefix:  # the name map has only the names that the safetensors files use
            name = name.replace("model.", self._stored_prefix)
        return (self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name,)
