"""A weight matrix on the device: floats, or a `QuantisedMatrix`'s own codes as `kernels/codes.py` reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from warmchat.models.quantise.gpu_format import GpuFormat, gpu_format
from warmchat.models.quantise.quantised import QuantisedMatrix


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    format: GpuFormat
    inputs: int
    weights: Tensor  # [output, input] as floats, or [output, word] as int16
    factors: Tensor | None = None  # [output, group], or with steps [output, block, scale and offset]; None for floats
    steps: Tensor | None = None  # [output, group]
    levels: Tensor | None = None
    input_order: Tensor | None = None  # see `QuantisedMatrix`

    @property
    def outputs(self) -> int:
        return len(self.weights)

    @property
    def by_output(self) -> dict[str, Any]:
        """The fields that have a row for each output."""
        return {name: each for name in ("weights", "factors", "steps") if (each := getattr(self, name)) is not None}

    def rows(self, indices: Sequence[int]) -> "Matrix":
        index = torch.tensor(indices, device=self.weights.device)
        return replace(self, **{name: each[index] for name, each in self.by_output.items()})

    def is_like(self, other: "Matrix") -> bool:
        """Whether one product could have the outputs of both."""
        tables = ((self.levels, other.levels), (self.input_order, other.input_order))
        has_same_tables = all(a is b if a is None or b is None else torch.equal(a, b) for a, b in tables)
        return self.format == other.format and has_same_tables


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """Their outputs end to end. They must be alike."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    tensors: dict[str, Any] = {name: torch.cat([each.by_output[name] for each in matrices]) for name in first.by_output}
    return replace(first, **tensors)


def upload(matrix: QuantisedMatrix | Tensor, device: torch.device, dtype: torch.dtype) -> Matrix:
    if isinstance(matrix, Tensor):
        bits = 8 * dtype.itemsize
        return Matrix(GpuFormat(bits, bits), matrix.shape[1], matrix.to(device).to(dtype).contiguous())
    if matrix.format.rotated:
        return _unrotated(matrix, device)
    format, levels = gpu_format(matrix.format), matrix.format.levels
    return Matrix(
        format,
        matrix.shape[1],
        _pack(torch.tensor(matrix.codes, device=device), format),
        _block_factors(matrix, device) if format.step_bits else _group_factors(matrix, format, device),
        _steps(matrix, device) if format.step_bits else None,
        torch.tensor(np.resize(np.array(levels, np.uint8), 16).view(np.int32), device=device) if levels else None,
        None if matrix.input_order is None else torch.tensor(matrix.input_order, device=device),
    )


def _unrotated(matrix: QuantisedMatrix, device: torch.device) -> Matrix:
    """A GGUF's rarer types come widened to the CPU's rotated 8 bits. These kernels rotate no inputs."""
    format = gpu_format(matrix.format)
    groups = matrix.dequantise(device).unflatten(1, (-1, format.group))
    scales = (groups.abs().amax(2) / 127).half().float().clamp_(min=2.0**-24)
    codes = (groups / scales[..., None]).round_().clamp_(-128, 127).add_(128).to(torch.uint8)
    return Matrix(format, matrix.shape[1], _pack(codes.flatten(1), format), _halves(scales, -128 * scales))


def _group_factors(matrix: QuantisedMatrix, format: GpuFormat, device: torch.device) -> Tensor:
    scales, offsets = matrix.group_factors(device)
    factors = _halves(scales, -matrix.format.zero * scales - offsets)
    return factors.repeat_interleave(matrix.format.group // format.group, dim=1)


def _halves(scales: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([scales, offsets], dim=2).half().view(torch.int32)[..., 0]


def _block_factors(matrix: QuantisedMatrix, device: torch.device) -> Tensor:
    scales = matrix.scales.astype(np.float32)
    offsets = matrix.format.zero * scales if matrix.offsets is None else matrix.offsets
    return torch.tensor(np.stack([scales, -offsets], axis=2), device=device) * matrix.format.unit


def _steps(matrix: QuantisedMatrix, device: torch.device) -> Tensor:
    steps = torch.tensor(matrix.scale_steps, device=device)
    return steps if matrix.offset_steps is None else steps | torch.tensor(matrix.offset_steps, device=device) << 4


def _pack(codes: Tensor, format: GpuFormat) -> Tensor:
    fields: Tensor = codes.unflatten(1, (-1, 16 // format.field_bits, 8))  # [output, chunk, field, word]
    if format.field_bits == 4:
        fields = fields[:, :, 0::2] | fields[:, :, 1::2] << 4
    chunks = fields.transpose(2, 3).flatten(2)
    if format.code_bits < format.field_bits:
        low, *high = format.planes
        planes = [_plane(chunks, low, format), *(_plane(chunks >> low, width, format) for width in high)]
        chunks = torch.cat(planes, dim=1)
    return chunks.contiguous().view(torch.int16).flatten(1)


def _plane(chunks: Tensor, width: int, format: GpuFormat) -> Tensor:
    """The lowest `width` bits of each field. `chunks` is [output, chunk, byte]."""
    sharing, mask = format.field_bits // width, 255 // (2**format.field_bits - 1) * (2**width - 1)
    masked = pad(chunks & mask, (0, 0, 0, -chunks.shape[1] % sharing))
    plane = masked[:, ::sharing].clone()
    for place in range(1, sharing):
        plane |= masked[:, place::sharing] << place * width
    return plane
