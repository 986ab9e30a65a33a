"""A weight matrix on the device: floats, or a `QuantisedMatrix`'s own codes as `kernels/matmul.py` reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from warmchat.models.quantise.quantised import QuantisedMatrix

MAX_GROUP = 128  # a tile holds whole groups


@dataclass(frozen=True, slots=True, eq=False)
class Matrix:
    weights: Tensor  # [output, input] as floats, or [output, word] as int16
    bits: int
    factors: Tensor | None = None  # [output, group]; None for floats
    levels: Tensor | None = None
    input_order: Tensor | None = None  # see `QuantisedMatrix`

    @property
    def outputs(self) -> int:
        return len(self.weights)

    @property
    def inputs(self) -> int:
        return self.weights.shape[1] * (1 if self.factors is None else 16 // self.bits)

    @property
    def group(self) -> int:
        return self.inputs // (1 if self.factors is None else self.factors.shape[1])

    def rows(self, indices: Sequence[int]) -> "Matrix":
        index = torch.tensor(indices, device=self.weights.device)
        return replace(self, weights=self.weights[index], factors=None if self.factors is None else self.factors[index])

    def is_like(self, other: "Matrix") -> bool:
        """Whether one product could have the outputs of both."""
        tables = ((self.levels, other.levels), (self.input_order, other.input_order))
        has_same_tables = all(a is b if a is None or b is None else torch.equal(a, b) for a, b in tables)
        return (self.bits, self.group) == (other.bits, other.group) and has_same_tables


def joined(matrices: Sequence[Matrix]) -> Matrix:
    """Their outputs end to end. They must be alike."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    factors = [each.factors for each in matrices if each.factors is not None]
    weights = torch.cat([each.weights for each in matrices])
    return replace(first, weights=weights, factors=torch.cat(factors) if factors else None)


def upload(matrix: QuantisedMatrix | Tensor, device: torch.device, dtype: torch.dtype) -> Matrix:
    """Codes of 5 and 6 bits take a byte each, as do those of 4 bits in groups that are too small for a chunk."""
    if isinstance(matrix, Tensor):
        return Matrix(matrix.to(device).to(dtype).contiguous(), 8 * dtype.itemsize)
    if matrix.format.rotated:
        return _unrotated(matrix, device)
    weight_format = matrix.format
    group = math.gcd(weight_format.group, MAX_GROUP)
    bits = 4 if weight_format.bits <= 4 and group >= 32 else 8
    scales, offsets = matrix.group_factors(device)
    factors = _factors(scales, -weight_format.zero * scales - offsets)
    factors = factors.repeat_interleave(weight_format.group // group, dim=1)
    levels = np.resize(np.array(weight_format.levels, np.uint8), 16 * bool(weight_format.levels)).view(np.int32)
    return Matrix(
        _pack(torch.tensor(matrix.codes, device=device), bits),
        bits,
        factors,
        torch.tensor(levels, device=device) if len(levels) else None,
        None if matrix.input_order is None else torch.tensor(matrix.input_order, device=device),
    )


def _unrotated(matrix: QuantisedMatrix, device: torch.device) -> Matrix:
    """A GGUF's rarer types come widened to the CPU's rotated 8 bits. These kernels rotate no inputs."""
    groups = matrix.dequantise(device).unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2) / 127).half().float().clamp_(min=2.0**-24)
    codes = (groups / scales[..., None]).round_().clamp_(-128, 127).add_(128).to(torch.uint8)
    return Matrix(_pack(codes.flatten(1), 8), 8, _factors(scales, -128 * scales))


def _factors(scales: Tensor, offsets: Tensor) -> Tensor:
    return torch.stack([scales, offsets], dim=2).half().view(torch.int32)[..., 0]


def _pack(codes: Tensor, bits: int) -> Tensor:
    fields: Tensor = codes.unflatten(1, (-1, 16 // bits, 8))  # [output, chunk, field, word]
    if bits == 4:
        fields = fields[:, :, 0::2] | fields[:, :, 1::2] << 4
    return fields.transpose(2, 3).contiguous().view(torch.int16).flatten(1)
