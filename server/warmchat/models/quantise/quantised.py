"""A quantised matrix in one form, whichever file or quantiser it came from.

The inputs of each output are cut into blocks, and each block into groups. A weight is

    unit * (scale[block] * scale_step[group] * (level(code) - zero)  -  offset[block] * offset_step[group])

A step that a format lacks counts as 1, and an offset that it lacks as 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.quantise.weight_format import ROTATION, WeightFormat

ARRAYS = ("codes", "scales", "scale_steps", "offsets", "offset_steps")  # the fields that have a row for each output


@dataclass(frozen=True)
class QuantisedMatrix:
    format: WeightFormat
    codes: NDArray[np.uint8]  # [output, input]
    scales: NDArray[np.float16]  # [output, block]
    scale_steps: NDArray[np.int8] | None = None  # [output, group]
    offsets: NDArray[np.float16] | None = None  # [output, block]
    offset_steps: NDArray[np.int8] | None = None  # [output, group]
    input_order: NDArray[np.int64] | None = None  # column `i` multiplies input `input_order[i]`, as in GPTQ's act-order

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def rows(self, index: slice | NDArray[np.int64]) -> "QuantisedMatrix":
        return replace(self, **{name: array[index] for name in ARRAYS if (array := getattr(self, name)) is not None})

    def dequantise(self, device: torch.device | None = None) -> torch.Tensor:
        """The weights in float32, as transformers would hold them: not rotated, and with the inputs in order."""
        codes = np.array(self.format.levels, np.uint8)[self.codes] if self.format.levels else self.codes
        weights = torch.tensor(codes, device=device).float()
        scales, offsets = self.group_factors(device)
        groups = weights.view(len(weights), -1, self.format.group)
        groups.sub_(self.format.zero).mul_(scales[..., None])
        if self.offsets is not None:
            groups.sub_(offsets[..., None])
        if self.format.rotated:
            weights = rotate(weights)
        return weights if self.input_order is None else weights[:, np.argsort(self.input_order)]

    def group_factors(self, device: torch.device | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Each group's whole scale and offset, as float32 `[output, group]`."""

        def for_each_group(factors: NDArray[np.float16], steps: NDArray[np.int8] | None) -> torch.Tensor:
            repeated = torch.tensor(factors, device=device).float().repeat_interleave(self.format.groups, dim=1)
            repeated *= self.format.unit
            if steps is not None and self.format.has_float_steps:
                return repeated * (torch.tensor(steps, device=device).short() << 7).view(torch.float16)
            return repeated if steps is None else repeated * torch.tensor(steps, device=device)

        scales = for_each_group(self.scales, self.scale_steps)
        if self.offsets is None:
            return scales, torch.zeros_like(scales)
        return scales, for_each_group(self.offsets, self.offset_steps)


def joined(matrices: Sequence[QuantisedMatrix | torch.Tensor]) -> QuantisedMatrix | None:
    """Their outputs end to end, if all are quantised alike and take their inputs in order."""
    alike = [each for each in matrices if isinstance(each, QuantisedMatrix) and each.input_order is None]
    if len(alike) < len(matrices) or len({each.format for each in alike}) != 1:
        return None
    present = [name for name in ARRAYS if getattr(alike[0], name) is not None]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in alike]) for name in present}
    return replace(alike[0], **arrays)


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Multiply each run of ROTATION inputs by the orthonormal Hadamard matrix. A second call undoes the first."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < ROTATION:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    return torch.matmul(rows.reshape(-1, ROTATION), hadamard.to(rows.device) / ROTATION**0.5).reshape(rows.shape)
