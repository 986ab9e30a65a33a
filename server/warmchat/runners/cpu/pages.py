"""Copies the fused runner's KV pages: within the pool, and to and from the lower tiers."""

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.interface import Bytes
from warmchat.runners.cpu.kernels.jit import SOURCE_DIGEST
from warmchat.runners.cpu.kernels.layout import Shape
from warmchat.runners.cpu.kernels.target import PAGE, PANEL


class FusedPages:
    page_size = PAGE

    def __init__(self, pool: NDArray[np.uint16], shape: Shape, packing_key: str) -> None:
        self.layout = f"kernels {SOURCE_DIGEST}, panels of {PANEL}, packed as {packing_key}"
        self._pool, self._shape = pool, shape
        self.page_bytes = pool.shape[0] * pool.shape[2] * pool.itemsize

    def copy(self, source: int, target: int) -> None:
        self._pool[:, target] = self._pool[:, source]

    def export(self, page: int, count: int) -> Bytes:
        data, size = self._pool[:, page].copy(), self._shape.head_size
        if count < PAGE:
            kept = np.arange(PAGE) < count
            data.reshape(-1, 2, PAGE // PANEL, size, PANEL)[:, 0] *= kept.reshape(-1, 1, PANEL)
            data.reshape(-1, 2, size // PANEL, PAGE, PANEL)[:, 1] *= kept[:, None]
        return data.reshape(-1).view(np.uint8)

    def load(self, page: int, data: Bytes) -> None:
        self._pool[:, page] = data.view(np.uint16).reshape(len(self._pool), -1)
