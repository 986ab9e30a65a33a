"""Brings a checkpoint's tensors to the device one at a time, so that the host never holds the model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.projections import Projected, Source, module_of
from warmchat.models.weights.experts import as_matrix
from warmchat.models.weights.source import WeightSource
from warmchat.runners.cuda.matrix import Matrix, joined, upload
from warmchat.runners.cuda.ops.matmul import NO_EPILOGUE, Epilogue, finish, multiply


@dataclass(frozen=True, slots=True)
class Projection:
    """Matrices that multiply one input, with their outputs end to end. There are several only if formats differ."""

    parts: Sequence[tuple[Matrix, Tensor | None]]  # each with its bias

    def __call__(self, inputs: Tensor, epilogue: Epilogue = NO_EPILOGUE) -> Tensor:
        if len(self.parts) == 1:
            return multiply(inputs, *self.parts[0], epilogue)
        outputs = torch.cat([multiply(inputs, matrix, bias) for matrix, bias in self.parts], dim=1)
        return finish(outputs[None], epilogue, inputs.dtype)


@dataclass(frozen=True, slots=True)
class Weights:
    source: WeightSource
    spec: ModelSpec
    device: torch.device
    dtype: torch.dtype

    def has(self, name: str) -> bool:
        return name in self.source.tensor_files

    def vector(self, name: str, length: int) -> Tensor:
        """In float32. The kernels check no bounds, so every size is checked here."""
        values = self.source.tensor(name).flatten()
        if len(values) != length:
            raise Unsuitable(f"{name} has {len(values)} values, but the config implies {length}")
        return values.to(self.device)

    def gains(self, prefix: str, norm: str | None, length: int, *, is_offset: bool = True) -> Tensor:
        """A norm that has no name has no gains, and gets ones."""
        if norm is None:
            return torch.ones(length, dtype=torch.float32, device=self.device)
        return self.vector(f"{prefix}{norm}.weight", length) + self.spec.norm_offset * is_offset

    def stream_gains(self, prefix: str, norm: str | None, *, is_offset: bool = True) -> Tensor | None:
        """Of a norm over the residual stream, if there is one."""
        return self.gains(prefix, norm, self.spec.hidden, is_offset=is_offset) if norm else None

    def matrix(self, name: str, inputs: int, outputs: int | None = None) -> Matrix:
        stored = self.source.stored(name)
        if isinstance(stored, Tensor):
            stored = as_matrix(name, stored.to(self.device), is_transposed=self.spec.has_transposed_experts)
        if stored.shape[1] != inputs or outputs not in (None, stored.shape[0]):
            raise Unsuitable(f"{name} has the shape {tuple(stored.shape)}, which does not fit the config")
        return upload(stored, self.device, self.dtype)

    def projection(self, prefix: str, projected: Sequence[Projected], inputs: int) -> Projection:
        runs: list[list[tuple[Matrix, Tensor | None]]] = []
        sources = [source for each in projected for source in each.sources]
        for source in sources:
            matrix, bias = self._linear(prefix, source, inputs)
            if not (runs and matrix.is_like(runs[-1][0][0])):
                runs.append([])
            runs[-1].append((matrix, bias))
        if sum(matrix.outputs for run in runs for matrix, _ in run) != sum(each.outputs for each in projected):
            raise Unsuitable(f"the outputs of {prefix}{module_of(sources[0])} do not fit the config")
        return Projection([(joined([matrix for matrix, _ in run]), self._joined_bias(run)) for run in runs])

    def linear(self, prefix: str, module: str, inputs: int, outputs: int) -> Projection:
        return self.projection(prefix, [Projected((module,), outputs)], inputs)

    def _joined_bias(self, parts: Sequence[tuple[Matrix, Tensor | None]]) -> Tensor | None:
        """A part that has no bias gets zeros, if another has one."""
        zeros = torch.empty(0, dtype=self.dtype, device=self.device).new_zeros
        biases = [zeros(matrix.outputs) if bias is None else bias for matrix, bias in parts]
        return None if all(bias is None for _, bias in parts) else torch.cat(biases)

    def _linear(self, prefix: str, source: Source, inputs: int) -> tuple[Matrix, Tensor | None]:
        module = prefix + module_of(source)
        matrix = self.matrix(f"{module}.weight", inputs)
        bias = self.vector(f"{module}.bias", matrix.outputs).to(self.dtype) if self.has(f"{module}.bias") else None
        if isinstance(source, str):
            return matrix, bias
        rows = source.indices(matrix.outputs)
        return matrix.rows(rows), None if bias is None else bias[rows]
