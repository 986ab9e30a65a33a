"""A matrix as GPTQ, AWQ and compressed-tensors all define it: a weight is scale[group] * (code - zero[group])."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat

BLOCKS = (128, 64, 32, 16)  # a block shares one activation scale, so a longer one would lose accuracy


@dataclass(frozen=True)
class GroupedMatrix:
    bits: int
    codes: NDArray[np.uint8]  # [output, input]
    scales: NDArray[np.float32]  # [output, group]
    zeros: NDArray[np.uint8] | None  # [output, group]; None if each is the middle code
    groups: NDArray[np.int64]  # the group of each input

    @property
    def middle_code(self) -> int:
        return 1 << (self.bits - 1)

    def dequantise(self) -> torch.Tensor:
        weights = self.codes.astype(np.float32)
        weights -= self.middle_code if self.zeros is None else self.zeros.take(self.groups, axis=1)
        weights *= self.scales.take(self.groups, axis=1)
        return torch.from_numpy(weights)

    def as_quantised(self) -> QuantisedMatrix | None:
        """The same integers, with each group's inputs side by side. None if no `WeightFormat` can hold them."""
        order = np.argsort(self.groups, kind="stable")
        sorted_groups = self.groups[order]
        block = next((size for size in BLOCKS if _fills_blocks(sorted_groups, size)), None)
        has_wide_zeros = self.zeros is not None and self.bits == 8
        if block is None or has_wide_zeros or np.abs(self.scales).max() > np.finfo(np.float16).max:
            return None
        input_order = None if np.array_equal(sorted_groups, self.groups) else order
        codes = self.codes if input_order is None else self.codes.take(input_order, axis=1)
        block_groups = sorted_groups[::block]
        scales = self.scales.take(block_groups, axis=1).astype(np.float16)
        if self.zeros is None:
            weight_format = WeightFormat(self.bits, block, block, zero=self.middle_code)
            return QuantisedMatrix(weight_format, codes, scales, input_order=input_order)
        weight_format = WeightFormat(self.bits, block, block, has_offsets=True, has_offset_steps=True)
        zeros = self.zeros.take(block_groups, axis=1).astype(np.int8)
        return QuantisedMatrix(
            weight_format, codes, scales, offsets=scales, offset_steps=zeros, input_order=input_order
        )


def _fills_blocks(sorted_groups: NDArray[np.int64], size: int) -> bool:
    """Whether the inputs can be cut into blocks of this size that each lie within one group."""
    return len(sorted_groups) % size == 0 and np.array_equal(sorted_groups[::size], sorted_groups[size - 1 :: size])
