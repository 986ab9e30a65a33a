"""The residual streams and their RMS norms. Gains are float32."""

from typing import NamedTuple

import torch
from torch import Tensor

from warmchat.runners.cuda import gpu
from warmchat.runners.cuda.kernels import rowwise
from warmchat.runners.cuda.ops.sizes import tile_count, width

BLOCK = 1024


class Update(NamedTuple):
    """A block's output on its way into the residual streams."""

    values: Tensor | None  # `[token, size]`, or one for each stream
    gain: Tensor | None = None  # of an RMS norm that comes first
    scale: float = 1.0
    sum_scale: float = 1.0  # multiplies the stream once the values have joined it
    epsilon: float | None = None  # of that norm, where it differs from the next one's
    gates: Tensor | None = None  # `[token, stream]`: twice their sigmoids multiply the values


def add_and_norm(residual: Tensor, update: Update, gain: Tensor | None, epsilon: float) -> Tensor:
    """Add `update` to `residual` in place, and return the next block's input.

    `residual` is `[token, size]`, or `[token, stream, size]`. Each stream has its own norm and its own gains.
    """
    out, size, (values, gates) = torch.empty_like(residual), residual.shape[-1], (update.values, update.gates)
    rowwise.add_and_norm[len(residual), residual.shape[1:-1].numel()](
        residual, values, update.gain, gates, gain, out, 0 if gates is None else gates.stride(0), float(update.scale),
        float(update.sum_scale), epsilon if update.epsilon is None else update.epsilon, epsilon,
        IS_SHARED=values is not None and values.ndim < residual.ndim, SIZE=size, WIDTH=width(size),
        num_warps=8 if size > 2048 else 4, **gpu.describe(out.device).launch_options,
    )  # fmt: skip
    return out


def rms_norm(values: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return add_and_norm(values.contiguous(), Update(None), gain, epsilon)


def sum_streams(streams: Tensor, gates: Tensor) -> Tensor:
    """The sum over `[token, stream, size]`, after each element is multiplied by the sigmoid of its gate."""
    tokens, count, size = streams.shape
    out = streams.new_empty((tokens, size))
    rowwise.sum_streams[tokens, tile_count(size, BLOCK)](
        streams, gates, out, STREAMS=count, SIZE=size, BLOCK=BLOCK, **gpu.describe(out.device).launch_options
    )
    return out
