"""Quantises a float checkpoint for `--precision int4`, one matrix at a time."""

from functools import cached_property

import torch

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.progress import Progress
from warmchat.models.quantise.calibration import calibration_tokens, measure_hessians
from warmchat.models.quantise.error_feedback import round_with_feedback
from warmchat.models.quantise.int4_formats import choose_formats
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.experts import as_matrix


def int4_bytes(spec: ModelSpec) -> int:
    """The size of the layers' matrices and the head. An embedding table that is not tied to the head is left out."""
    return sum(projection.bytes_in(weight_format) for projection, weight_format in choose_formats(spec).items())


class Int4Quantiser:
    """Quantises matrices on demand, in any order. The first call also calibrates the model, so it takes longest."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec, progress: Progress) -> None:
        self._checkpoint = checkpoint
        self._spec = spec
        self._progress = progress

    @cached_property
    def formats(self) -> dict[str, WeightFormat]:
        """By tensor name, for each matrix of the layers and for the head. It needs no weights."""
        return {
            name: weight_format
            for projection, weight_format in choose_formats(self._spec).items()
            for name in projection.names
        }

    def quantise(self, name: str) -> QuantisedMatrix:
        """`name` is one of `formats`."""
        weight_format, hessian = self.formats[name], self._hessians[name]
        weights = as_matrix(name, self._checkpoint.tensor(name), is_transposed=self._spec.has_transposed_experts)
        matrix = round_with_feedback(weights, hessian, weight_format)
        if not torch.from_numpy(matrix.scales).isfinite().all():
            raise Unsuitable(f"{name} has weights that are too large for a float16 scale, or are not numbers")
        return matrix

    @cached_property
    def _hessians(self) -> dict[str, torch.Tensor]:
        checkpoint, spec = self._checkpoint, self._spec
        sequences = calibration_tokens(checkpoint, spec.vocabulary, spec.max_positions)
        return measure_hessians(checkpoint, spec, sequences, self._progress)
