"""The fused runner's KV pages: where each layer lies in one, and copies of them."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import Bytes
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.kernels.target import PAGE, PANEL
from warmchat.runners.cpu.sources import KV, source_digest

KV_DIGEST = source_digest(KV)

Halves = NDArray[np.uint16]  # the bits of float16 values


def kv_starts(*specs: ModelSpec) -> list[int]:
    """Where each layer's values begin in a page, and then where the last one's end. A head's follow its model's."""
    return [0, *itertools.accumulate(2 * PAGE * heads * size for spec in specs for heads, size in _kv_shapes(spec))]


def _kv_shapes(spec: ModelSpec) -> list[tuple[int, int]]:
    mixers = (layer.mixer for layer in spec.layers)
    return [
        spec.kv_shape(each) if isinstance(each, AttentionSpec) and each.kv_from is None else (0, 0) for each in mixers
    ]


class FusedPages:
    page_size = PAGE

    def __init__(self, pool: Halves, specs: Sequence[ModelSpec], packed_digest: str) -> None:
        self.layout = f"kernels {SOURCE_DIGEST}, runner {KV_DIGEST}, panels of {PANEL}, weights {packed_digest}"
        self._pool, self.page_bytes = pool, pool.shape[1] * pool.itemsize
        self._starts, self._shapes = kv_starts(*specs), [shape for spec in specs for shape in _kv_shapes(spec)]

    def copy(self, source: int, target: int) -> None:
        self._pool[target] = self._pool[source]

    def copy_token(self, source: int, target: int) -> None:
        """From one slot to another. A slot is page * PAGE + the place in the page."""
        (from_page, from_place), (to_page, to_place) = divmod(source, PAGE), divmod(target, PAGE)
        (from_panel, from_column), (to_panel, to_column) = divmod(from_place, PANEL), divmod(to_place, PANEL)
        layers = zip(self._layers(self._pool[from_page]), self._layers(self._pool[to_page]), strict=True)
        for (keys, values), (to_keys, to_values) in layers:
            to_keys[:, to_panel, :, to_column] = keys[:, from_panel, :, from_column]
            to_values[:, :, to_place] = values[:, :, from_place]

    def export(self, page: int, count: int) -> Bytes:
        data, kept = self._pool[page].copy(), np.arange(PAGE) < count
        for keys, values in self._layers(data) if count < PAGE else ():
            keys *= kept.reshape(-1, 1, PANEL)
            values *= kept[:, None]
        exported: Bytes = data.view(np.uint8)
        return exported

    def load(self, page: int, data: Bytes) -> None:
        self._pool[page] = data.view(np.uint16)

    def host_bytes(self, page: int) -> Bytes:
        data: Bytes = self._pool[page].view(np.uint8)
        return data

    def _layers(self, page: Halves) -> Iterator[tuple[Halves, Halves]]:
        """Each layer's keys and values, as [head, ...] with the further axes that `Model.pool` describes."""
        for start, (heads, size) in zip(self._starts, self._shapes, strict=False):
            if heads:
                layer = page[start : start + 2 * PAGE * heads * size]
                keys = layer.reshape(heads, 2, PAGE // PANEL, size, PANEL)[:, 0]
                yield keys, layer.reshape(heads, 2, size // PANEL, PAGE, PANEL)[:, 1]
