"""Rounds a matrix so that its outputs change as little as they can, by the method of GPTQ.

The inputs are rounded one after another. Each rounding error is made up for by moving the weights that are still to
be rounded, as far as their inputs correlate with this one. After a Hadamard rotation, one input that is much larger
than its neighbours shows as a correlation between all of them, so the same step protects outlier channels.
"""

import numpy as np
import torch

from warmchat.models.quantise.quantised import QuantisedMatrix, rotate
from warmchat.models.quantise.weight_format import WeightFormat

CHUNK_GROUPS = 8192  # groups that are rounded side by side: enough to hide torch's overhead, and they stay in cache
SHRINKAGE = 0.1  # of each input's own mean square, added to it: a short text overstates correlations
DAMPING = 0.1  # of the median input's mean square, added to all: an input that was idle in the text still counts
CLIP = 0.5  # how far past the last level a group's extreme weight may lie, in steps
SMALLEST_SCALE = 2**-24  # the smallest float16 above zero


def round_with_feedback(weights: torch.Tensor, hessian: torch.Tensor, weight_format: WeightFormat) -> QuantisedMatrix:
    """`hessian` is from `measure_hessians`. The format must be rotated, with a zero and one scale for each group."""
    feedback = _feedback(hessian)
    codes = np.empty(weights.shape, np.uint8)
    scales = np.empty((len(weights), weights.shape[1] // weight_format.group), np.float16)
    chunk_rows = max(1, CHUNK_GROUPS // len(hessian))
    for first in range(0, len(weights), chunk_rows):
        rows = slice(first, first + chunk_rows)
        spans = rotate(weights[rows].float()).unflatten(1, (len(hessian), -1)).permute(1, 2, 0).contiguous()
        span_levels, span_scales = _round_spans(spans, feedback, weight_format)
        codes[rows] = span_levels.add_(weight_format.zero).to(torch.uint8).flatten(0, 1).T.numpy()
        scales[rows] = span_scales.flatten(0, 1).T.numpy()
    return QuantisedMatrix(weight_format, codes, scales)


def _feedback(hessian: torch.Tensor) -> torch.Tensor:
    """[span, i, j]: how much of the error of input `j` is added to input `i`, for `j` after `i`.

    With the Hessian factored as L D L', an error `e` costs the sum of D[i] * (e[i] + sum(L[j, i] * e[j]))**2.
    So rounding from the last input to the first lets each term be made as small as the grid allows.
    """
    mean_squares = hessian.diagonal(dim1=1, dim2=2)
    floor = DAMPING * mean_squares.median() + 1e-5 * mean_squares.amax(1, keepdim=True) + 1e-20
    damped = hessian + torch.diag_embed(SHRINKAGE * mean_squares + floor)
    factor = torch.linalg.cholesky(rotate(rotate(damped).mT).double())
    unit_lower: torch.Tensor = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    return unit_lower.mT.float().contiguous()


def _round_spans(
    weights: torch.Tensor, feedback: torch.Tensor, weight_format: WeightFormat
) -> tuple[torch.Tensor, torch.Tensor]:
    """`weights` is [span, input, output]. Returns the signed levels in that shape, and [span, group, output] scales."""
    size, zero = weight_format.group, weight_format.zero
    levels, errors = torch.empty_like(weights), torch.empty_like(weights)
    scales = []
    for end in range(weights.shape[1], 0, -size):
        group = slice(end - size, end)
        targets = torch.baddbmm(weights[:, group], feedback[:, group, end:], errors[:, end:])
        scale = _scale(targets, zero)
        for index in reversed(range(size)):
            one, later = slice(end - size + index, end - size + index + 1), slice(end - size + index + 1, end)
            target = torch.baddbmm(targets[:, index : index + 1], feedback[:, one, later], errors[:, later])
            levels[:, one] = target.div_(scale).round_().clamp_(-zero, zero - 1)
            errors[:, one] = torch.addcmul(weights[:, one], target, scale, value=-1)
        scales.append(scale)
    return levels, torch.cat(scales[::-1], dim=1)


def _scale(targets: torch.Tensor, zero: int) -> torch.Tensor:
    """Each group's scale. Its sign maps the largest weight to the negative levels, of which there is one more."""
    low, high = targets.amin(1, keepdim=True), targets.amax(1, keepdim=True)
    larger, smaller = torch.maximum(-low, high), torch.minimum(-low, high)
    scale = torch.maximum(larger / (zero + CLIP), smaller / (zero - 1 + CLIP))
    scale = scale.clamp_(min=SMALLEST_SCALE).half().float()
    return torch.where(high > -low, -scale, scale)
