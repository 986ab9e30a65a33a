"""Quantises float weights to the INT8 format."""

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.quantise.quantised import QuantisedMatrix, rotate
from warmchat.models.quantise.weight_format import INT8

ROWS = 256  # quantised at a time, so that the temporary arrays stay in the CPU's cache


def quantise_int8(weights: torch.Tensor) -> QuantisedMatrix:
    """`weights` is [output, input], in any float type."""
    codes = np.empty(weights.shape, np.uint8)
    scales = np.empty((len(weights), weights.shape[1] // INT8.group), np.float16)
    for first in range(0, len(weights), ROWS):
        rows = slice(first, first + ROWS)
        groups = rotate(weights[rows].float()).unflatten(1, (-1, INT8.group))
        scales[rows] = _rounded_up((groups.abs().amax(-1) / 127).numpy())
        groups.div_(torch.from_numpy(scales[rows]).float()[..., None]).round_().add_(INT8.zero)
        codes[rows] = groups.flatten(1).to(torch.uint8).numpy()
    return QuantisedMatrix(INT8, codes, scales)


def _rounded_up(exact: NDArray[np.float32]) -> NDArray[np.float16]:
    """Round scales up to a float16 above zero. With a smaller scale, the largest weight would not fit in a code."""
    nearest = exact.astype(np.float16)
    return np.where((nearest < exact) | (nearest == 0), np.nextafter(nearest, np.float16(np.inf)), nearest)
