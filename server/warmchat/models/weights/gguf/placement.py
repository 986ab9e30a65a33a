"""Says where each of transformers' parameters lies in a GGUF file, whose converter splits, joins and reorders them."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from warmchat.models.weights.gguf.decoder import Architecture
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.ollama import ALTERNATING_EXPERTS
from warmchat.models.weights.gguf.qwen import NGRAM_TABLE
from warmchat.models.weights.gguf.tensor_names import TensorNames

Indices = NDArray[np.int64]
Shapes = dict[str, tuple[int, ...]]

FUSED_PARTS = {
    ".attn_qkv.": (".q_proj.", ".k_proj.", ".v_proj."),
    "_down_inject.": (".input_mix_weight_down.", ".block_inject_weight."),
}
# The buffers of an n-gram hash, whose integers are too large for a float32 tensor, and the keys that hold them.
HASH_KEYS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


@dataclass(frozen=True)
class Placement:
    sources: tuple[str, ...]  # their outputs are joined
    rows: Indices | None = None  # the parameter's rows among those, if not all in order
    input_order: Indices | None = None  # as in `QuantisedMatrix`
    # "latent": the sources are each head's keys, transposed, and its values.
    # "alternating": in the one source, each expert's gate and up outputs take turns.
    joining: Literal["end to end", "latent", "alternating"] = "end to end"
    key: str | None = None  # if the values are those of this key, and not the source's


class Placer:
    def __init__(self, file: GgufFile, architecture: Architecture, config: Any, shapes: Shapes) -> None:
        self._file, self._architecture, self._config, self._shapes = file, architecture, config, shapes
        self._names = TensorNames(file, config)

    def place(self, name: str) -> Placement:
        if key := HASH_KEYS.get(name.rpartition(".")[2]):
            return Placement((NGRAM_TABLE,), key=key)
        placement = Placement(self._names.sources(name))
        first = placement.sources[0]
        if ".linear_attn." in name:
            return self._in_delta_net(name.partition(".linear_attn.")[2].removesuffix(".weight"), placement)
        if ".attn_k_b." in first:
            return replace(placement, joining="latent")
        if ALTERNATING_EXPERTS in first:
            return replace(placement, joining="alternating")
        for tensor, parts in FUSED_PARTS.items():
            if tensor in first and any(part in name for part in parts):
                placement = replace(placement, rows=self._rows_in_fused(name, first, parts))
        if self._architecture.interleaves_rope and (".q_proj." in name or ".k_proj." in name):
            rows = np.arange(self._file.shape(first)[0]) if placement.rows is None else placement.rows
            return replace(placement, rows=rows.reshape(-1, self._config.head_dim // 2, 2).swapaxes(1, 2).ravel())
        return placement

    def _rows_in_fused(self, name: str, source: str, parts: tuple[str, ...]) -> Indices:
        """The tensor `source` holds the outputs of several parameters end to end, whose names differ in `parts`."""
        own = next(index for index, part in enumerate(parts) if part in name)
        sizes = [self._shapes.get(name.replace(parts[own], part), (0,))[0] for part in parts]
        # A layer that reads another's KV has no keys and values, though its file may keep their projections.
        if (rows := self._file.shape(source)[0]) != sum(sizes) and all(sizes):
            raise ValueError(f"its tensor {source} has {rows} rows, but its metadata implies {sum(sizes)}")
        return sum(sizes[:own]) + np.arange(sizes[own])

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
        if source.endswith("ssm_in.weight"):  # as [key head, its queries, keys, values and gates]
            grouped = np.arange(len(channels) + len(values)).reshape(key_heads, -1)
            ends = np.cumsum([config.linear_key_head_dim] * 2 + [len(values) // key_heads])
            *inputs, gates = (each.ravel() for each in np.split(grouped, ends, axis=1))
            return replace(placement, rows=gates if part == "in_proj_z" else np.concatenate(inputs))
        rows = {
            **dict.fromkeys(("in_proj_qkv", "conv1d"), channels),
            **dict.fromkeys(("in_proj_b", "A_log", "dt_bias"), heads),
            "in_proj_z": values + len(channels) * source.endswith("attn_qkv_gate.weight"),
            "in_proj_a": heads + len(heads) * source.endswith("ssm_beta_alpha.weight"),
        }
        return replace(placement, rows=rows.get(part))
