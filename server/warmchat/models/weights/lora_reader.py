"""A LoRA adapter as a layer over another reader."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from warmchat.errors import StartupError
from warmchat.models.weights.disk_table import LookUpRows
from warmchat.models.weights.reader import Reader, TensorFiles

if TYPE_CHECKING:
    from warmchat.models.weights.lora import Lora


class LoraReader(Reader):
    """Merges the adapter into each tensor as it is read. The base must hold floats."""

    def __init__(self, base: Reader, lora: "Lora") -> None:
        super().__init__(base.config)
        self._base, self._patches = base, lora.patches

    @cached_property
    def tensor_files(self) -> TensorFiles:
        return self._base.tensor_files | {
            name: self._base.tensor_files[self._base_name(name)] for name in self._patches
        }

    @property
    def stored_bytes(self) -> int:
        return self._base.stored_bytes

    def read(self, name: str) -> torch.Tensor:
        if name not in self._patches:
            return self._base.read(name)
        return self._patches[name].apply(lambda: self._unmerged(name))

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return super().table_rows(name, rows) if name in self._patches else self._base.table_rows(name, rows)

    def open_table(self, name: str) -> LookUpRows:
        return super().open_table(name) if name in self._patches else self._base.open_table(name)

    def included_share(self) -> float:
        """The projection of the base's weights on the adapter's low-rank update, as a share of that update.

        An update is nearly orthogonal to the weights that it was trained on. So this is near 0, or near 1 if the base
        already includes the adapter. One matrix is too noisy to tell, so all are read.
        """
        overlap = size = 0.0
        for name, patch in self._patches.items():
            if patch.factors and patch.replacement is None:
                left, right = patch.factors
                overlap += float((left.T @ self._unmerged(name) * right).sum())
                size += float((left.T @ left * (right @ right.T)).sum())
        return overlap / size if size else 0.0

    def _unmerged(self, name: str) -> torch.Tensor:
        return self._base.read(self._base_name(name)).float()

    def _base_name(self, name: str) -> str:
        """A tied parameter is stored once, and GPT-2's checkpoints leave out the first part of each name."""
        source = self.config.skeleton.tied.get(name, name)
        for candidate in (name, name.partition(".")[2], source, source.partition(".")[2]):
            if candidate in self._base.tensor_files:
                return candidate
        raise StartupError(f"cannot merge the adapter of {self.config.name}: the base weights have no tensor {name}")
