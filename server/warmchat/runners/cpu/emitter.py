"""Adds operations to the fused step's table, and their tensors to the packed weights."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch

from warmchat.errors import Unsuitable
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.projections import Projected, Source, module_of
from warmchat.runners.cpu.kernels import operations as ops
from warmchat.runners.cpu.kernels.target import PANEL, padded
from warmchat.runners.cpu.states import history_floats

OperationFields = dict[str, float]  # of one operation

EPILOGUES = {"silu": ops.SILU, "gelu_tanh": ops.GELU_TANH, "relu2": ops.RELU2, "clamped_swiglu": ops.CLAMPED_SWIGLU}


class PackedMatrix(NamedTuple):
    """The values of the MATMUL's fields `matrix`, `outputs`, `format` and `input_order`."""

    start: int
    outputs: int
    format: int
    input_order: int


class Packer(Protocol):
    """Adds the checkpoint's tensors to the arrays that the kernels read, and says where they lie."""

    def has(self, name: str) -> bool: ...

    def read_vector(self, names: Sequence[str], length: int | None) -> torch.Tensor:
        """These tensors' values, end to end."""

    def add_vector(self, values: torch.Tensor) -> int: ...

    def add_matrices(self, prefix: str, parts: Sequence[Projected], inputs: int, cut: int) -> Iterator[PackedMatrix]:
        """Join the parts' outputs into as few matrices as their formats allow. None reaches across output `cut`.

        Each part is padded to whole panels.
        """

    def add_experts(self, name: str, shape: tuple[int, int, int], *, is_gated: bool) -> PackedMatrix:
        """`shape` is [expert, output, input]. The panels of a gate and an up projection are stored in turn."""

    def add_floats(self, matrix: torch.Tensor) -> PackedMatrix:
        """A matrix that was made from the checkpoint's. It is rounded to int8 if any matrix before it is quantised."""


def part_starts(parts: Sequence[Projected]) -> list[int]:
    """Where each part begins in a token's result, and where the last one ends."""
    return [sum(padded(part.outputs) for part in parts[:count]) for count in range(len(parts) + 1)]


class Emitter:
    def __init__(self, spec: ModelSpec, packer: Packer) -> None:
        self.spec, self.packer = spec, packer
        self.operations: list[OperationFields] = []
        self.state_floats = history_floats(spec)

    def add(self, kind: int, **fields: float) -> None:
        self.operations.append({"kind": kind, **fields})

    def take_state(self, floats: int) -> int:
        """Set aside this much of each slot of state, and say where it begins."""
        self.state_floats += floats
        return self.state_floats - floats

    def norm(self, prefix: str, norm: str | None, *, is_offset: bool = True) -> OperationFields:
        """A `make_input` that reads the residual stream."""
        width = self.spec.hidden
        gains = self.joined_gains(prefix, [norm], width, is_offset=is_offset) if norm else ops.ABSENT
        return {"kind": ops.NORM, "inputs": width, "vector": gains}

    def gains(self, prefix: str, norm: str, width: int) -> int:
        return self.joined_gains(prefix, [norm], width)

    def joined_gains(self, prefix: str, norms: Sequence[str], width: int, *, is_offset: bool = True) -> int:
        gains = self.packer.read_vector([f"{prefix}{norm}.weight" for norm in norms], len(norms) * width)
        return self.packer.add_vector(gains + self.spec.norm_offset * is_offset)

    def add_to_residual(
        self,
        make_input: OperationFields,
        prefix: str,
        projection: Source,
        norm: str | None,
        epsilon: float | None = None,
    ) -> None:
        parts = [Projected((projection,), self.spec.hidden)]
        if norm or self.spec.streams:
            self.project(make_input, prefix, parts, {})
            self.add_product(prefix, norm, epsilon)
        else:
            self.project(
                make_input, prefix, parts, {"epilogue": ops.ADD_TO_RESIDUAL, "scale": self.spec.residual_scale}
            )

    def add_product(self, prefix: str, norm: str | None, epsilon: float | None) -> None:
        """Add a block's output, which lies in `Scratch.product`, to the residual stream or streams."""
        spec = self.spec
        if spec.streams:
            self.add(ops.ADD_TO_STREAMS, streams=spec.streams.count, inputs=spec.streams.count * spec.hidden)
            return
        fields = {"kind": ops.ADD_NORMED, "scale": spec.residual_scale, "epsilon": epsilon or spec.norm_epsilon}
        self.operations.append(self.norm(prefix, norm) | fields)

    def project(
        self,
        make_input: OperationFields,
        prefix: str,
        parts: Sequence[Projected],
        fields: OperationFields,
        cut: int = 0,
    ) -> list[OperationFields]:
        """Add the parts' MATMULs, and return them. `make_input` runs again whenever the input's form changes."""
        inputs, first_output, matmuls = int(make_input["inputs"]), 0, []
        last_form: dict[str, int] = {}
        bias = self._bias(prefix, parts)
        for matrix in self.packer.add_matrices(prefix, parts, inputs, cut):
            form = {"format": matrix.format, "input_order": matrix.input_order}
            if form != last_form:
                self.operations.append(make_input | form)
            self.add(
                ops.MATMUL,
                inputs=inputs,
                outputs=matrix.outputs,
                first_output=first_output,
                result_width=part_starts(parts)[-1],
                format=matrix.format,
                matrix=matrix.start,
                vector=ops.ABSENT if bias is None else bias + first_output,
                epilogue=ops.STORE,
            )
            self.operations[-1] |= fields
            matmuls.append(self.operations[-1])
            first_output, last_form = first_output + matrix.outputs, form
        return matmuls

    def _bias(self, prefix: str, parts: Sequence[Projected]) -> int | None:
        has_biases = [self.packer.has(f"{prefix}{module_of(part.sources[0])}.bias") for part in parts]
        if not any(has_biases):
            return None
        pieces = []
        for part, has_bias in zip(parts, has_biases, strict=True):
            biases = [] if has_bias else [torch.zeros(part.outputs)]
            for each in part.sources if has_bias else ():
                bias = self.packer.read_vector([f"{prefix}{module_of(each)}.bias"], None)
                biases.append(bias if isinstance(each, str) else bias[each.indices(len(bias))])
            pieces.append(torch.cat([*biases, torch.zeros(-part.outputs % PANEL)]))
        if sum(map(len, pieces)) != part_starts(parts)[-1]:
            raise Unsuitable(
                f"the biases of {prefix}{module_of(parts[0].sources[0])} do not fit the checkpoint's config"
            )
        return self.packer.add_vector(torch.cat(pieces))
