"""Reads a GGUF model's config and tensors."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from transformers import AutoConfig

from warmchat.errors import Unsuitable
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.disk_table import DiskTable, LookUpRows, Shard, TableLayout
from warmchat.models.weights.gguf import other_architectures
from warmchat.models.weights.gguf.architectures import ARCHITECTURES, MUSE_SCALES
from warmchat.models.weights.gguf.file import GgufFile, open_gguf, reading
from warmchat.models.weights.gguf.header import TensorEntry
from warmchat.models.weights.gguf.ollama import translate_ollama
from warmchat.models.weights.gguf.rope import ROPE_TENSORS
from warmchat.models.weights.gguf.tensor_types import gpu_size, loaded_size, quantisation_label
from warmchat.models.weights.gguf.unread_keys import check_all_read
from warmchat.models.weights.gguf.weights import NativeWeights, Weights
from warmchat.models.weights.reader import Reader, TensorFiles

CONFIG_TENSORS = (*ROPE_TENSORS, *MUSE_SCALES)  # those whose values a config may need
NO_POOLING = (0, -1, 2**32 - 1)  # "none", and "unspecified" as a signed and as an unsigned number


def open_file(paths: Sequence[Path]) -> GgufFile:
    """The model in these parts, as llama.cpp's converter would have written it."""
    return translate_ollama(open_gguf(paths))


def read_config(name: str, file: GgufFile) -> ModelConfig:
    with reading(name):
        file, native = replace(file, read_keys=set()), ARCHITECTURES.get(file.architecture)
        if file.get("pooling_type", 0) not in NO_POOLING:
            raise ValueError("it has a pooling_type, so it is an embedding or ranking model and cannot chat")
        fields = native.config_fields(file) if native else other_architectures.config_fields(file)
        check_all_read(file)
        if native:  # a config's default ids belong to one model's vocabulary
            fields = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")) | fields
        return ModelConfig(name, AutoConfig.for_model(**fields))


class GgufReader(Reader):
    def __init__(self, config: ModelConfig, file: GgufFile) -> None:
        super().__init__(config, quantisation_label(file))
        self._file = file

    @cached_property
    def tensor_files(self) -> TensorFiles:
        with reading(self.config.name):
            sources = self._weights.sources
            self._check_all_used({source for each in sources.values() for source in each})
        return {name: (self._file.tensors[first].path, first) for name, (first, *_) in sources.items()}

    @property
    def stored_bytes(self) -> int:
        """A tensor that is widened to 8 bits counts at that size."""
        return sum(map(loaded_size, self._file.tensors.values()))

    @property
    def gpu_bytes(self) -> int:
        return sum(map(gpu_size, self._file.tensors.values()))

    def table_bytes(self, name: str, *, on_gpu: bool = False) -> int:
        return (gpu_size if on_gpu else loaded_size)(self._entry(name))

    def read(self, name: str) -> torch.Tensor:
        return self._weights.tensor(name)

    def source_name(self, name: str) -> str:
        return name if name in self.tensor_files else self.config.skeleton.tied.get(name, name)

    def floats(self, name: str) -> torch.Tensor:
        return self.read(self._stored_name(name))

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        return self._weights.stored(self._stored_name(name))

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self._weights.table_rows(self._stored_name(name), rows)

    def open_table(self, name: str) -> LookUpRows:
        entry = self._entry(name)
        shard = Shard(os.fsencode(entry.path.absolute()), entry.start, entry.shape[0])
        return DiskTable(TableLayout((shard,), entry.size // shard.rows, entry.type.name))

    def _entry(self, name: str) -> TensorEntry:
        _, source = self.tensor_files[self._stored_name(name)]
        return self._file.tensors[source]

    @cached_property
    def _weights(self) -> Weights:
        kind = NativeWeights if self._file.architecture in ARCHITECTURES else other_architectures.ProcessedWeights
        return kind(self._file, self.config.text, self.config.skeleton)

    def _stored_name(self, name: str) -> str:
        if (name := self.source_name(name)) not in self.tensor_files:
            raise Unsuitable(f"the checkpoint has no tensor {name}")
        return name

    def _check_all_used(self, used: set[str]) -> None:
        """A tensor with no place in the model is a part of it that would silently be left out."""
        config = self.config.text
        layers = config.num_hidden_layers
        draft_layers = range(self._file.get("nextn_predict_layers", 0))  # multi-token prediction, which is optional
        optional = (*ROPE_TENSORS, *(f"blk.{layers + layer}." for layer in draft_layers))
        # Files of Gemma 4 may keep the key and value projections of the layers that read another's KV.
        sharing = range(layers - self._file.get("attention.shared_kv_layers", 0), layers)
        optional += tuple(f"blk.{layer}.attn_{part}" for layer in sharing for part in "kv")
        if self._file.architecture == "muse-glimmer":  # its config has their values
            optional += tuple(f"blk.{layer}.attn_{part}_norm." for layer in range(layers) for part in "qk")
        if unused := [name for name in self._file.tensors if name not in used and not name.startswith(optional)]:
            raise ValueError(f"transformers' {config.model_type} has no place for its tensor {unused[0]!r:.80}")
