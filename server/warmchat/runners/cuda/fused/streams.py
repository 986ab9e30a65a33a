"""A hyper-connection (see `StreamsSpec`), which makes a block's input from several residual streams."""

from torch import Tensor
from torch.nn.functional import silu

from warmchat.models.spec.projections import Projected
from warmchat.models.spec.streams import INJECT, MIX_DOWN, MIX_UP, STREAM_NORM, StreamsSpec
from warmchat.runners.cuda.fused.weights import Weights
from warmchat.runners.cuda.ops.norms import sum_streams


class HyperConnection:
    def __init__(self, weights: Weights, streams: StreamsSpec, module: str, *, injects: bool) -> None:
        """The last one, before the output head, injects nothing."""
        prefix, width, self._rank = f"{module}.", streams.count * weights.spec.hidden, streams.rank
        # Both projections and the mean divide the normed streams by their count, so the gains do it once for all.
        self.gains = weights.gains(prefix, STREAM_NORM, width) / streams.count
        down, inject = Projected((MIX_DOWN,), streams.rank), Projected((INJECT,), streams.count)
        self._down = weights.projection(prefix, [down, inject] if injects else [down], width)
        self._up = weights.linear(prefix, MIX_UP, streams.rank, width)

    def __call__(self, normed: Tensor) -> tuple[Tensor, Tensor]:
        """The block's input, and the `Update.gates` for its output. `normed` are the streams after `gains`."""
        projected = self._down(normed.flatten(1))
        return sum_streams(normed, self._up(silu(projected[:, : self._rank]))), projected[:, self._rank :]
