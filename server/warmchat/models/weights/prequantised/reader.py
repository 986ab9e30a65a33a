"""Reads GPTQ, AWQ and compressed-tensors checkpoints, which store each quantised matrix as several tensors."""

from functools import cached_property
from pathlib import Path

import torch

from warmchat.errors import StartupError, Unsuitable
from warmchat.models.quantise.quantised import QuantisedMatrix, joined
from warmchat.models.weights import experts
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.prequantised.grouped import GroupedMatrix
from warmchat.models.weights.prequantised.layouts import CODES, OTHER_PARTS, plain_name, unpack_matrix
from warmchat.models.weights.prequantised.scheme import read_scheme
from warmchat.models.weights.safetensors import SafetensorsReader

ADVICE = "use a 4-bit GGUF, GPTQ, AWQ, NVFP4 or compressed-tensors checkpoint, or an unquantised one"


class PrequantisedReader(SafetensorsReader):
    def __init__(self, config: ModelConfig, folder: Path) -> None:
        try:
            self._scheme = read_scheme(config.quantization_config)
        except Unsuitable as error:
            raise StartupError(f"{config.name} is quantised with {error}, which is not supported: {ADVICE}") from None
        super().__init__(config, folder, self._scheme.label)

    def read(self, name: str) -> torch.Tensor:
        if name not in self._modules:
            return super().read(name)
        return self._as_parameter(name, self._unpack(name).dequantise())

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        if name in self._modules:
            matrix = self._unpack(name)
            return matrix.as_quantised() or matrix.dequantise()
        parts = experts.part_names(name, self.tensor_files)
        return joined([self.stored(part) for names in parts for part in names]) or self.floats(name)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.read(name)[rows] if name in self._modules else super().table_rows(name, rows)

    def _plain_name(self, key: str) -> str | None:
        return plain_name(key)

    def _estimate_bytes(self) -> int:
        return self._scheme.estimate_bytes(self.config.skeleton)

    @cached_property
    def _modules(self) -> dict[str, str]:
        """For each quantised matrix, the stored name of its module.

        Raises if scales belong to no matrix, as leaving them out would change the model's output.
        """
        for key in self._paths:
            module, _, part = key.rpartition(".")
            if part in OTHER_PARTS and not any(f"{module}.{codes}" in self._paths for codes in CODES):
                raise StartupError(
                    f"cannot load {self.config.name}: {key} belongs to no quantised matrix, "
                    "so the checkpoint is damaged, or scales its activations, which is not supported"
                )
        keys = {name: key.rpartition(".") for name, (_, key) in self.tensor_files.items()}
        return {name: module for name, (module, _, part) in keys.items() if part in CODES}

    def _unpack(self, name: str) -> GroupedMatrix:
        module = self._modules[name]
        parts = {
            part: self._read_key(key) for part in CODES + OTHER_PARTS if (key := f"{module}.{part}") in self._paths
        }
        try:
            return unpack_matrix(self._scheme, parts)
        except ValueError as error:
            raise StartupError(f"cannot read {module} of {self.config.name} as {self.quantisation}: {error}") from error
