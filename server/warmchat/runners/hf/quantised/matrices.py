"""Gives each matrix of a transformers model in the form that the kernels multiply, and as floats."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.quantise.error_feedback import round_with_feedback
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import INT8
from warmchat.models.weights.experts import GATE_UP, rows_with_gates_first
from warmchat.runners.choice import AS_STORED
from warmchat.runners.hf.quantised.formats import float_matrix_format, matrix_names
from warmchat.runners.hf.quantised.parameters import Parameters


def in_whole_blocks(rows: Tensor) -> Tensor:
    """Pad the inputs with zeros, so that a matrix of any width can be quantised."""
    missing = -rows.shape[-1] % INT8.block
    return torch.nn.functional.pad(rows, (0, missing)) if missing else rows


class Matrices:
    """A matrix is [output, input], with any experts' outputs end to end. A parameter is as the model has it."""

    def __init__(self, checkpoint: Checkpoint, model: Any, precision: str) -> None:
        self._parameters, self._model, self._precision = Parameters(checkpoint, model), model, precision
        self._skeleton = checkpoint.skeleton
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.names = matrix_names(self._skeleton) & self._shapes.keys()
        self.hessians: dict[str, Tensor] = {}  # `int4` needs one for each matrix

    def experts_in(self, name: str) -> int:
        return int(self._shapes[name][0]) if name in self._skeleton.experts else 1

    def is_transposed(self, name: str) -> bool:
        """Whether the parameter has its inputs before its outputs."""
        if name in self._skeleton.experts:
            return bool(self._model.get_submodule(name.rpartition(".")[0]).is_transposed)
        return name in self._skeleton.transposed

    def as_read(self, name: str) -> Tensor:
        """Any parameter or buffer, in the type that the reader gives."""
        if (tensor := self._parameters.floats(name)).shape != self._shapes[name]:
            raise _wrong_shape(name)
        return tensor

    def floats(self, name: str) -> Tensor:
        return self.as_read(name).float()

    def as_stored(self, name: str) -> QuantisedMatrix | None:
        """The matrix or embedding table with the checkpoint's own codes, if it has any."""
        if self._precision != AS_STORED or not (matrix := self._parameters.quantised(name)):
            return None
        *experts, outputs, inputs = self._oriented(name, torch.empty(self._shapes[name], device="meta")).shape
        if matrix.shape != (self.experts_in(name) * outputs, inputs):
            raise _wrong_shape(name)
        if experts and self.is_transposed(name) and name.endswith(GATE_UP):  # the reader has put the gates first
            return matrix.rows(np.argsort(rows_with_gates_first(experts[0], outputs)))
        return matrix

    def quantised(self, name: str) -> QuantisedMatrix:
        if matrix := self.as_stored(name):
            return matrix
        rows = in_whole_blocks(self._oriented(name, self.as_read(name)).flatten(0, -2))
        weight_format = float_matrix_format(self._skeleton, name, self._precision)
        if weight_format == INT8:
            return quantise_int8(rows)
        return round_with_feedback(rows, self.hessians[name], weight_format)

    def as_parameter(self, name: str, matrix: QuantisedMatrix) -> Tensor:
        shape = self._oriented(name, torch.empty(self._shapes[name], device="meta")).shape
        return self._oriented(name, matrix.dequantise()[:, : shape[-1]].reshape(shape))

    def _oriented(self, name: str, tensor: Tensor) -> Tensor:
        return tensor.mT if self.is_transposed(name) else tensor


def _wrong_shape(name: str) -> Unsuitable:
    return Unsuitable(f"the checkpoint's {name} does not have the shape that its config gives")
