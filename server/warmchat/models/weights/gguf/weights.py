"""The weights of an architecture in `ARCHITECTURES`, under transformers' names and with its row order."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from gguf import GGMLQuantizationType, dequantize, quant_shape_from_byte_shape
from numpy.typing import NDArray

from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import INT8
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.torch_threads import torch_threads
from warmchat.models.weights.experts import GATE_UP, as_matrix, as_parameter
from warmchat.models.weights.gguf.architectures import ARCHITECTURES
from warmchat.models.weights.gguf.blocks import NATIVE_TYPES, unpack
from warmchat.models.weights.gguf.file import GgufFile
from warmchat.models.weights.gguf.placement import Placement, Placer
from warmchat.models.weights.gguf.tensor_types import FLOAT_TYPES

NORM = re.compile(r"(?<!ssm_)norm(_[a-z]+)?\.weight$")  # any but a recurrent mixer's
DEQUANTISED_ROWS, CHECKED_ROWS = 128, 8  # the former at a time, so that they stay in the CPU's cache
NORMS_WITHOUT_OFFSET = {("muse-glimmer", "output_norm.weight")}


def as_floats(stored: NDArray[np.uint8], kind: GGMLQuantizationType) -> NDArray[np.float32]:
    if kind in FLOAT_TYPES:
        return torch.from_numpy(stored).view(FLOAT_TYPES[kind]).float().numpy()
    rows = stored.reshape(-1, stored.shape[-1])
    if kind in NATIVE_TYPES and len(rows) > DEQUANTISED_ROWS:
        # Our own reader is three times as quick as the gguf package's. If they differ, the start-up check must see it.
        values = _dequantised(rows, kind)
        if np.allclose(values[:CHECKED_ROWS], dequantize(rows[:CHECKED_ROWS], kind), atol=0, equal_nan=True):
            return values.reshape(*stored.shape[:-1], -1)
    return dequantize(stored, kind)


def _dequantised(rows: NDArray[np.uint8], kind: GGMLQuantizationType) -> NDArray[np.float32]:
    values = np.empty(quant_shape_from_byte_shape(rows.shape, kind), np.float32)
    with torch_threads(1):  # the operations are so short that threads would mostly wait for one another
        for first in range(0, len(rows), DEQUANTISED_ROWS):
            some = slice(first, first + DEQUANTISED_ROWS)
            values[some] = unpack(rows[some], kind).dequantise().numpy()
    return values


class Weights(Protocol):
    @property
    def sources(self) -> Mapping[str, list[str]]:
        """For each of transformers' parameters, the file's tensors that it is made from."""

    def tensor(self, name: str) -> torch.Tensor: ...

    def table_rows(self, name: str, rows: slice) -> torch.Tensor: ...

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor: ...


class NativeWeights:
    def __init__(self, file: GgufFile, config: Any, skeleton: Skeleton) -> None:
        self._file, self._config, self._skeleton = file, config, skeleton
        self._architecture = ARCHITECTURES[file.architecture]
        self._shapes = skeleton.shapes | skeleton.buffers

    @property
    def sources(self) -> dict[str, list[str]]:
        return {name: list(placement.sources) for name, placement in self._placements.items()}

    def tensor(self, name: str) -> torch.Tensor:
        placement = self._placements[name]
        if placement.key:
            return torch.tensor(self._file.require(placement.key), dtype=torch.int64)
        first = placement.sources[0]
        values = self._joined(placement, [self._read_floats(source) for source in placement.sources])
        if placement.input_order is not None:
            values = values[:, np.argsort(placement.input_order)]
        if NORM.search(first) and (self._file.architecture, first) not in NORMS_WITHOUT_OFFSET:
            values -= self._architecture.norm_offset
        if first.endswith(".ssm_a"):
            values = np.log(-values)
        is_transposed = self._architecture.transposes_experts
        if is_transposed and name.endswith(f"{GATE_UP}_bias"):
            values = values.reshape(len(values), 2, -1).swapaxes(1, 2)
        return as_parameter(name, torch.from_numpy(values), self._shapes[name], is_transposed=is_transposed)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return torch.from_numpy(self._read_floats(self._placements[name].sources[0], rows))

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        """Experts come as one matrix, with their outputs end to end."""
        placement = self._placements[name]
        entry, *others = (self._file.tensors[source] for source in placement.sources)
        if len(entry.shape) == 1 or placement.key or placement.joining == "latent":
            return self.tensor(name)
        if all(other.type == entry.type for other in others):
            if entry.type in NATIVE_TYPES:
                return replace(unpack(self._bytes(placement), entry.type), input_order=placement.input_order)
            if entry.type in FLOAT_TYPES:
                matrix = torch.from_numpy(self._bytes(placement)).view(FLOAT_TYPES[entry.type])
                return matrix if placement.input_order is None else matrix[:, np.argsort(placement.input_order)]
        matrix = as_matrix(name, self.tensor(name), is_transposed=self._architecture.transposes_experts)
        return matrix if entry.shape[-1] % INT8.block else quantise_int8(matrix)

    @cached_property
    def _placements(self) -> dict[str, Placement]:
        """Raises `ValueError` if a tensor is missing, or has a shape that the metadata does not give it."""
        placer, placements = Placer(self._file, self._architecture, self._config, self._shapes), {}
        for name, shape in self._shapes.items():
            if name not in self._skeleton.tied:
                placements[name] = placer.place(name)
                self._check_shape(placements[name], shape)
        return placements

    def _check_shape(self, placement: Placement, shape: tuple[int, ...]) -> None:
        """The converter drops axes of length 1, and gives some vectors two axes."""
        if placement.key:
            if (length := len(self._file.require(placement.key))) != shape[0]:
                raise ValueError(f"its {placement.key} has {length} values, but its metadata implies {shape[0]}")
            return
        first, *others = map(self._file.shape, placement.sources)
        if placement.joining == "latent":
            first = (*first[:-2], *reversed(first[-2:]))
        values, rows = sum(map(math.prod, (first, *others))), placement.rows
        if rows is not None:
            values = values // max(1, first[0]) * len(rows)
        has_inputs = len(shape) != 2 or placement.sources[0].endswith(".bias") or first[-1] == shape[-1]
        is_inside = rows is None or rows.max() < first[0]
        may_differ = placement.joining == "latent" or ".indexer." in placement.sources[0]  # in their outputs
        can_join = all(
            each == first or (may_differ and (each[:-2], each[-1]) == (first[:-2], first[-1])) for each in others
        )
        if not (values == math.prod(shape) and has_inputs and is_inside and can_join):
            raise ValueError(
                f"its tensor {placement.sources[0]} has the shape {self._file.shape(placement.sources[0])}, "
                f"but its metadata implies {shape}"
            )

    def _read_floats(self, source: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return as_floats(self._file.read_bytes(source, rows), self._file.tensors[source].type)

    def _bytes(self, placement: Placement) -> NDArray[np.uint8]:
        """No block spans two rows, so rows can be put back in transformers' order while they are still bytes."""
        joined = self._joined(placement, [self._file.read_bytes(source) for source in placement.sources])
        return joined.reshape(-1, joined.shape[-1])

    @staticmethod
    def _joined(placement: Placement, parts: list[NDArray[Any]]) -> NDArray[Any]:
        is_matrix = not placement.sources[0].endswith(".bias")
        if placement.joining == "latent":
            parts = [parts[0].swapaxes(1, 2), parts[1]]
        elif placement.joining == "alternating":
            parts = [parts[0][:, 0::2], parts[0][:, 1::2]]
        joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=parts[0].ndim - 1 - is_matrix)
        return joined if placement.rows is None else joined[placement.rows]
