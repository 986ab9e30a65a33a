"""Pinned host memory for copies of a device's pages. It is pinned once, as pinning is slow and stalls the device."""

import logging
import weakref
from collections import deque

import numpy as np
import torch

from warmchat.cache.types import Bytes
from warmchat.errors import first_line

log = logging.getLogger(__name__)

BLOCK_BYTES = 1 << 30  # torch rounds each pinned allocation up to a power of two, so the arena is made of such blocks


class HostArena:
    def __init__(self, page_bytes: int, pages: int, *, pin: bool) -> None:
        self._page_bytes, self._free = page_bytes, deque[Bytes]()
        while (missing := pages - len(self._free)) > 0:
            count = min(missing, max(1, BLOCK_BYTES // page_bytes))
            try:
                block = torch.empty((count, page_bytes), dtype=torch.uint8, pin_memory=pin)
            except RuntimeError as error:
                log.warning("Part of the host cache is slow, as it could not be pinned: %s", first_line(error))
                return
            self._free.extend(block.numpy())

    def take(self) -> Bytes:
        """Room for a page, which is free again once nothing refers to the array. Any thread may call it.

        A copy that is being loaded thus outlives its eviction. If all are in use, this is ordinary memory.
        """
        try:
            slot = self._free.pop()
        except IndexError:
            return np.empty(self._page_bytes, np.uint8)
        lent = slot.view()
        weakref.finalize(lent, self._free.append, slot).atexit = False
        return lent
