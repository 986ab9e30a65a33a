"""The residual stream and its RMS norms. Gains are float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import rowwise
from warmchat.runners.cuda.ops.sizes import width


class Update(NamedTuple):
    """A block's output on its way into the residual stream."""

    values: Tensor | None
    gain: Tensor | None = None  # of an RMS norm that comes first
    scale: float = 1.0
    sum_scale: float = 1.0  # multiplies the stream once the values have joined it


def add_and_norm(residual: Tensor, update: Update, gain: Tensor | None, epsilon: float) -> Tensor:
    """Add `update` to the residual stream in place, and return the next block's input."""
    out, (tokens, size) = torch.empty_like(residual), residual.shape
    rowwise.add_and_norm[tokens,](
        residual, update.values, update.gain, gain, out, float(update.scale), float(update.sum_scale), epsilon,
        SIZE=size, WIDTH=width(size), num_warps=8 if size > 2048 else 4, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out


def rms_norm(values: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return add_and_norm(values, Update(None), gain, epsilon)
