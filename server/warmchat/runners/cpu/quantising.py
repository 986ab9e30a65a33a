"""Decides what format each of a model's matrices has on the fused runner."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.quantise.int4 import Int4Quantiser
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.reference.forward import ReadTensor
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.experts import as_matrix, as_parameter
from warmchat.models.weights.source import WeightSource
from warmchat.runners.cpu.panels import Matrix

Readers = tuple[Callable[[str], Matrix], ReadTensor]


@dataclass(frozen=True)
class Weights:
    source: WeightSource
    spec: ModelSpec
    floats_as: Literal["stored", "int8", "int4"]  # a matrix that is already quantised keeps its own values

    @contextmanager
    def open(self, folder: Path, progress: Progress) -> Iterator[Readers]:
        """Gives the matrices to pack, and the tensors for transformers to check them with. `folder` is for scratch."""
        if self.floats_as != "int4":
            yield (self._as_int8 if self.floats_as == "int8" else self._stored), self.source.tensor
            return
        assert isinstance(self.source, Checkpoint)
        with TemporaryDirectory(dir=folder) as scratch:
            int4 = _Int4Weights(self.source, self.spec, Int4Quantiser(self.source, self.spec, progress), Path(scratch))
            yield int4.matrix, int4.tensor

    def _stored(self, name: str) -> Matrix:
        matrix = self.source.stored(name)
        if isinstance(matrix, QuantisedMatrix):
            return matrix
        return as_matrix(name, matrix, is_transposed=self.spec.has_transposed_experts)

    def _as_int8(self, name: str) -> Matrix:
        matrix = self._stored(name)
        return matrix if isinstance(matrix, QuantisedMatrix) else quantise_int8(matrix)


@dataclass(frozen=True)
class _Int4Weights:
    """Four bits move the logits so far that a fault could hide in the difference from the float model.

    So transformers checks the kernels with the quantised matrices, which wait on disk until it needs them.
    """

    checkpoint: Checkpoint
    spec: ModelSpec
    quantiser: Int4Quantiser
    scratch: Path

    def matrix(self, name: str) -> QuantisedMatrix:
        if name not in self.quantiser.formats:
            return quantise_int8(self.checkpoint.tensor(name))
        matrix = self.quantiser.quantise(name)
        (self.scratch / name).write_bytes(pickle.dumps(matrix))
        return matrix

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self.quantiser.formats:
            return self.checkpoint.tensor(name)
        matrix: QuantisedMatrix = pickle.loads((self.scratch / name).read_bytes())
        shape = self.checkpoint.skeleton.shapes[name]
        return as_parameter(name, matrix.dequantise(), shape, is_transposed=self.spec.has_transposed_experts)
