"""Finds the parts of each quantised matrix in a checkpoint's files."""

from dataclasses import dataclass
from pathlib import Path

import torch

from warmchat.errors import StartupError
from warmchat.models.files.folder import open_weights
from warmchat.models.weights.prequantised.grouped import GroupedMatrix
from warmchat.models.weights.prequantised.layouts import CODES, OTHER_PARTS, unpack_matrix
from warmchat.models.weights.prequantised.scheme import Scheme


@dataclass(frozen=True)
class PrequantisedWeights:
    model_name: str
    scheme: Scheme
    tensor_paths: dict[str, Path]  # by stored name; the parts of one matrix may be in different shards

    def check_parts(self) -> None:
        """Raise if scales belong to no matrix, as leaving them out would change the model's output."""
        for key in self.tensor_paths:
            module, _, part = key.rpartition(".")
            if part in OTHER_PARTS and not any(f"{module}.{codes}" in self.tensor_paths for codes in CODES):
                raise StartupError(
                    f"cannot load {self.model_name}: {key} belongs to no quantised matrix, "
                    "so the checkpoint is damaged, or scales its activations, which is not supported"
                )

    def matrix(self, key: str) -> GroupedMatrix | None:
        """The matrix whose codes are stored under this name, or None if it is the name of a float tensor."""
        module, _, part = key.rpartition(".")
        if part not in CODES:
            return None
        keys = {part: f"{module}.{part}" for part in CODES + OTHER_PARTS}
        parts = {part: self._read(key) for part, key in keys.items() if key in self.tensor_paths}
        try:
            return unpack_matrix(self.scheme, parts)
        except ValueError as error:
            raise StartupError(f"cannot read {module} of {self.model_name} as {self.scheme.label}: {error}") from error

    def _read(self, key: str) -> torch.Tensor:
        with open_weights(self.tensor_paths[key]) as tensors:
            tensor: torch.Tensor = tensors.get_tensor(key)
        return tensor
