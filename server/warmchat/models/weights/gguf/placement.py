"""Says where each of transformers' parameters lies in a GGUF file, whose converter splits, joins and reorders them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gguf import MODEL_ARCH_NAMES, get_tensor_name_map
from numpy.typing import NDArray

from warmchat.models.spec.families import quirks_of
from warmchat.models.weights.gguf.decoder import Architecture
from warmchat.models.weights.gguf.file import GgufFile

Indices = NDArray[np.int64]

# Parameters of a layer that the `gguf` package's name map misses: the sets of tensors that each may be made from.
SPLIT_OR_RENAMED: dict[str, list[tuple[str, ...]]] = {
    "experts.gate_up_proj": [("ffn_gate_up_exps.weight",), ("ffn_gate_exps.weight", "ffn_up_exps.weight")],
    "experts.gate_up_proj_bias": [("ffn_gate_exps.bias", "ffn_up_exps.bias")],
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
    "linear_attn.in_proj_qkv.weight": [("attn_qkv_gate.weight",), ("attn_qkv.weight",)],
    "linear_attn.in_proj_z.weight": [("attn_qkv_gate.weight",), ("attn_gate.weight",)],
    "linear_attn.in_proj_b.weight": [("ssm_ba.weight",), ("ssm_beta_alpha.weight",), ("ssm_beta.weight",)],
    "linear_attn.in_proj_a.weight": [("ssm_ba.weight",), ("ssm_beta_alpha.weight",), ("ssm_alpha.weight",)],
}


@dataclass(frozen=True)
class Placement:
    sources: tuple[str, ...]  # their outputs are joined
    rows: Indices | None = None  # the parameter's rows among those, if not all in order
    input_order: Indices | None = None  # as in `QuantisedMatrix`


class Placer:
    def __init__(self, file: GgufFile, architecture: Architecture, config: Any) -> None:
        self._file, self._architecture, self._config = file, architecture, config
        self._stored_prefix = quirks_of(config.model_type).stored_prefix
        known_as = next(key for key, name in MODEL_ARCH_NAMES.items() if name == file.architecture)
        self._names = get_tensor_name_map(known_as, config.num_hidden_layers)

    def place(self, name: str) -> Placement:
        placement = Placement(self._sources(name))
        first = placement.sources[0]
        if ".linear_attn." in name:
            return self._in_delta_net(name.partition(".linear_attn.")[2].removesuffix(".weight"), placement)
        if self._architecture.interleaves_rope and (".attn_q." in first or ".attn_k." in first):
            pairs = np.arange(self._file.shape(first)[0]).reshape(-1, self._config.head_dim // 2, 2)
            return replace(placement, rows=pairs.swapaxes(1, 2).ravel())
        return placement

    def _sources(self, name: str) -> tuple[str, ...]:
        for ending, choices in SPLIT_OR_RENAMED.items():
            if name.endswith(ending):
                layer = name.split(".")[2]
                named = [tuple(f"blk.{layer}.{tensor}" for tensor in choice) for choice in choices]
                return next((each for each in named if each[0] in self._file.tensors), named[-1])
        if self._stored_prefix:  # the name map has only the names that the safetensors files use
            name = name.replace("model.", self._stored_prefix)
        return (self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name,)

    def _in_delta_net(self, part: str, placement: Placement) -> Placement:
        config, source = self._config, placement.sources[0]
        key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
        heads = np.arange(config.linear_num_value_heads)  # where the file has each of transformers' heads
        if self._architecture.tiles_value_heads:
            heads = heads.reshape(-1, key_heads).T.ravel()
        values = (heads[:, None] * size + np.arange(size)).ravel()
        keys = np.arange(2 * key_heads * config.linear_key_head_dim)
        channels = np.concatenate([keys, len(keys) + values])
        if part == "out_proj":
            is_in_order = (np.diff(values) == 1).all()
            return placement if is_in_order else replace(placement, input_order=np.argsort(values))
        if source.endswith("ssm_ba.weight"):  # as [key head, b then a, head of its group]
            both = np.arange(2 * len(heads)).reshape(key_heads, 2, -1)
            return replace(placement, rows=both[:, int(part == "in_proj_a")].ravel())
        rows = {
            **dict.fromkeys(("in_proj_qkv", "conv1d"), channels),
            **dict.fromkeys(("in_proj_b", "A_log", "dt_bias"), heads),
            "in_proj_z": values + len(channels) * source.endswith("attn_qkv_gate.weight"),
            "in_proj_a": heads + len(heads) * source.endswith("ssm_beta_alpha.weight"),
        }
        return replace(placement, rows=rows.get(part))
