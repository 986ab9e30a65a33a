"""The fused runner's KV pages: where each layer lies in one, and copies of them."""

import itertools

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import Bytes
from warmchat.models.spec.model import AttentionSpec, ModelSpec
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.kernels.target import PAGE, PANEL
from warmchat.runners.cpu.sources import KV, source_digest

KV_DIGEST = source_digest(KV)


def kv_starts(spec: ModelSpec) -> list[int]:
    """Where each layer's values begin in a page, and then where the last one's end."""
    return [0, *itertools.accumulate(2 * PAGE * heads * size for heads, size in _kv_shapes(spec))]


def _kv_shapes(spec: ModelSpec) -> list[tuple[int, int]]:
    mixers = (layer.mixer for layer in spec.layers)
    return [
        spec.kv_shape(each) if isinstance(each, AttentionSpec) and each.kv_from is None else (0, 0) for each in mixers
    ]


class FusedPages:
    page_size = PAGE

    def __init__(self, pool: NDArray[np.uint16], spec: ModelSpec, packed_digest: str) -> None:
        self.layout = f"kernels {SOURCE_DIGEST}, runner {KV_DIGEST}, panels of {PANEL}, weights {packed_digest}"
        self._pool, self.page_bytes = pool, pool.shape[1] * pool.itemsize
        self._starts, self._shapes = kv_starts(spec), _kv_shapes(spec)

    def copy(self, source: int, target: int) -> None:
        self._pool[target] = self._pool[source]

    def export(self, page: int, count: int) -> Bytes:
        data, kept = self._pool[page].copy(), np.arange(PAGE) < count
        for layer, (heads, size) in zip(np.split(data, self._starts[1:-1]), self._shapes, strict=True):
            if heads and count < PAGE:
                layer.reshape(heads, 2, PAGE // PANEL, size, PANEL)[:, 0] *= kept.reshape(-1, 1, PANEL)
                layer.reshape(heads, 2, size // PANEL, PAGE, PANEL)[:, 1] *= kept[:, None]
        exported: Bytes = data.view(np.uint8)
        return exported

    def load(self, page: int, data: Bytes) -> None:
        self._pool[page] = data.view(np.uint16)

    def host_bytes(self, page: int) -> Bytes:
        data: Bytes = self._pool[page].view(np.uint8)
        return data
