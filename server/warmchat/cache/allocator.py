"""Counts references to pages, and decides which page is given up next."""

import heapq
from collections import OrderedDict


class Allocator:
    """A page is free, held by running sequences, or idle: unheld, but with KV worth keeping."""

    def __init__(self, pages: int) -> None:
        self._free = list(range(pages))  # a heap: low pages first keeps untouched memory untouched
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders: dict[int, int] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        """Hold a free page, or else the one that has been idle longest."""
        page = heapq.heappop(self._free) if self._free else self._idle.popitem(last=False)[0]
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] = self.holders.get(page, 0) + 1

    def drop(self, page: int, *, keep: bool) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if keep:
            self._idle[page] = None
        else:
            heapq.heappush(self._free, page)
