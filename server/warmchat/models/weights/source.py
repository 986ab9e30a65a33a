"""What a runner that does without transformers' model code reads its weights from."""

from collections.abc import Mapping
from typing import Protocol

import torch

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.weights.disk_table import LookUpRows


class WeightSource(Protocol):
    """A `Checkpoint`, which describes these, or a `Miniature`."""

    @property
    def tensor_files(self) -> Mapping[str, object]: ...

    def tensor(self, name: str) -> torch.Tensor: ...

    def table_rows(self, name: str, rows: slice) -> torch.Tensor: ...

    def open_table(self, name: str) -> LookUpRows: ...

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor: ...
