"""Modules that take the place of a tower's layers in transformers' model, and run them on the fused kernels."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from warmchat.runners.cpu.encoders.encoder import FusedEncoder, Pass
from warmchat.runners.cpu.encoders.layers import EncoderLayer
from warmchat.runners.hf.vision.sources import TowerSource


def fused_layers(source: TowerSource, read: Callable[[str], Tensor]) -> nn.ModuleList:
    """One for each of `source.layers`. They take one tile at a time."""

    def read_layers() -> Iterator[EncoderLayer]:
        for index, empty in enumerate(source.layers):
            layer, prefix = copy.deepcopy(empty), f"{source.family.layers_name}.{index}."
            layer.load_state_dict({name: read(prefix + name) for name in layer.state_dict()}, assign=True)
            yield source.family.encoder_layer(layer, source.config)

    shared = _Shared(encoder := FusedEncoder(read_layers(), torch.get_num_threads()))
    tapped = {*source.family.tapped_layers(source.config), encoder.depth - 1}
    return nn.ModuleList(_FusedLayer(shared, index, is_tapped=index in tapped) for index in range(encoder.depth))


@dataclass(slots=True)
class _Shared:
    encoder: FusedEncoder
    work: Pass | None = None  # it holds the residual stream, in float32, from the first layer to the last


class _FusedLayer(nn.Module):
    def __init__(self, shared: _Shared, index: int, *, is_tapped: bool) -> None:
        super().__init__()
        self._shared, self._index, self._is_tapped = shared, index, is_tapped

    def forward(self, hidden: Tensor, *_: object, position_embeddings: Sequence[Tensor] = (), **__: object) -> Tensor:
        """Unless it is tapped, it returns its input. After any of torch's operations, that library's threads spin for
        milliseconds on the cores that the kernels need.
        """
        shared, encoder = self._shared, self._shared.encoder
        if not self._index:
            rows, *rotations = (each.flatten(0, -2).float().numpy() for each in (hidden, *position_embeddings))
            shared.work = encoder.begin(np.array(rows, order="C"), [len(rows)], rotations)
        work = shared.work
        assert work
        encoder.run(work, range(self._index, self._index + 1))
        if self._index + 1 == encoder.depth:
            shared.work = None
        return torch.from_numpy(work.batch.hidden).view(hidden.shape).to(hidden.dtype) if self._is_tapped else hidden
