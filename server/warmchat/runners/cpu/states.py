"""The fused runner's pool of recurrent states."""

import numpy as np

from warmchat.cache.types import Bytes
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.kernels.target import PAGE


class FusedStates:
    """A `PageMemory` whose pages are slots of state."""

    page_size = PAGE

    def __init__(self, pool: Floats, kv_layout: str) -> None:
        self._pool, self.layout, self.page_bytes = pool, f"states of {kv_layout}", pool[0].nbytes

    def copy(self, source: int, target: int) -> None:
        self._pool[target] = self._pool[source]

    def export(self, page: int, count: int) -> Bytes:
        data: Bytes = self._pool[page].copy().view(np.uint8)
        return data

    def load(self, page: int, data: Bytes) -> None:
        self._pool[page] = data.view(np.float32)

    def host_bytes(self, page: int) -> Bytes:
        data: Bytes = self._pool[page].view(np.uint8)
        return data
