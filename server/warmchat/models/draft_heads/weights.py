"""A draft head's spec and tensors, under the names of a small model of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.spec.draft_head import TOKEN_ORDER
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.config import HEAD, ModelConfig
from warmchat.models.weights.disk_table import LookUpRows
from warmchat.models.weights.reader import Reader


class HeadConfig(ModelConfig):
    """The config of a head's layers. `shapes` adds the head's own tensors to theirs, or with None removes one."""

    def __init__(self, name: str, layers: Any, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
        super().__init__(name, layers)
        self._shapes = shapes

    @cached_property
    def skeleton(self) -> Skeleton:
        layers = ModelConfig(self.name, self.whole).skeleton
        return replace(
            layers, shapes={name: shape for name, shape in {**layers.shapes, **self._shapes}.items() if shape}
        )


@dataclass(frozen=True)
class HeadWeights:
    """A `WeightSource`."""

    name: str
    fingerprint: str
    spec: ModelSpec
    reader: Reader

    @property
    def tensor_files(self) -> Mapping[str, object]:
        return self.reader.tensor_files

    def tensor(self, name: str) -> torch.Tensor:
        return self.reader.floats(name).float()

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.reader.table_rows(name, rows)

    def open_table(self, name: str) -> LookUpRows:
        return self.reader.open_table(name)

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        """The output head comes with each cluster's tokens together."""
        matrix = self.reader.stored(name)
        if name != HEAD or TOKEN_ORDER not in self.tensor_files:
            return matrix
        order = self.tensor(TOKEN_ORDER).long()
        return matrix.rows(order.numpy()) if isinstance(matrix, QuantisedMatrix) else matrix[order]
