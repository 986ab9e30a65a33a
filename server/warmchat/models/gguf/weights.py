"""The weights of an architecture in `ARCHITECTURES`, under transformers' names and with its row order."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from gguf import MODEL_ARCH_NAMES, dequantize, get_tensor_name_map
from numpy.typing import NDArray

from warmchat.models.gguf.architectures import ARCHITECTURES
from warmchat.models.gguf.blocks import NATIVE_TYPES, unpack
from warmchat.models.gguf.file import GgufFile
from warmchat.models.gguf.tensor_types import FLOAT_TYPES
from warmchat.models.int8 import quantise_int8
from warmchat.models.quantised import QuantisedMatrix
from warmchat.models.skeleton import Skeleton
from warmchat.models.weight_format import INT8


class Weights(Protocol):
    @property
    def sources(self) -> Mapping[str, list[str]]:
        """For each of transformers' parameters, the file's tensors that it is made from."""

    def tensor(self, name: str) -> torch.Tensor: ...

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor: ...


class NativeWeights:
    def __init__(self, file: GgufFile, config: Any, skeleton: Skeleton) -> None:
        self._file, self._config, self._skeleton = file, config, skeleton
        self._architecture = ARCHITECTURES[file.architecture]

    @cached_property
    def sources(self) -> dict[str, list[str]]:
        """Raises `ValueError` if a tensor is missing, or has a shape that the metadata does not give it."""
        architecture = next(key for key, name in MODEL_ARCH_NAMES.items() if name == self._file.architecture)
        name_map = get_tensor_name_map(architecture, self._config.num_hidden_layers)
        sources = {}
        for name, shape in self._skeleton.shapes.items():
            if name not in self._skeleton.tied:
                source = name_map.get_name(name, try_suffixes=(".weight", ".bias")) or name
                if (found := self._file.shape(source)) != shape:
                    raise ValueError(f"its tensor {source} has the shape {found}, but its metadata implies {shape}")
                sources[name] = [source]
        return sources

    def tensor(self, name: str) -> torch.Tensor:
        (source,) = self.sources[name]
        kind = self._file.tensors[source].type
        if kind in FLOAT_TYPES:
            values = torch.from_numpy(self._rows(source)).view(FLOAT_TYPES[kind]).float()
        else:
            values = torch.from_numpy(dequantize(self._rows(source), kind))
        if source.endswith("norm.weight"):
            values -= self._architecture.norm_offset
        return values.reshape(self._skeleton.shapes[name])

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        (source,) = self.sources[name]
        entry = self._file.tensors[source]
        if len(entry.shape) == 1:
            return self.tensor(name)
        if entry.type in FLOAT_TYPES:
            return torch.from_numpy(self._rows(source)).view(FLOAT_TYPES[entry.type])
        if entry.type in NATIVE_TYPES:
            return unpack(self._rows(source), entry.type)
        return self.tensor(name) if entry.shape[1] % INT8.block else quantise_int8(self.tensor(name))

    def _rows(self, source: str) -> NDArray[np.uint8]:
        """No block spans two rows, so rows can be put back in transformers' order while they are still bytes."""
        rows = self._file.read_bytes(source)
        if not (self._architecture.interleaves_rope and (".attn_q." in source or ".attn_k." in source)):
            return rows
        heads = self._file.shape(source)[0] // self._config.head_dim
        pairs = rows.reshape(heads, self._config.head_dim // 2, 2, -1)
        return pairs.swapaxes(1, 2).reshape(rows.shape)
