"""Counts references to pages, and decides which page is given up next."""

import heapq
import itertools
from collections.abc import Callable

from warmchat.cache.recency import Recency


class Allocator:
    """A page is free, held by running sequences, or idle: unheld, but with KV worth keeping."""

    def __init__(self, pages: int, spared: Callable[[int], bool]) -> None:
        self._free = list(range(pages))  # a heap: low pages first keeps untouched memory untouched
        self.idle = Recency(spared)
        self.holders: dict[int, int] = {}

    def has(self, count: int, beside: list[int], *, gently: bool = False) -> bool:
        """Whether `count` pages could be taken while those in `beside` are held. `gently` takes no spared page."""
        if not gently:
            return count <= len(self._free) + len(self.idle) - sum(page in self.idle for page in beside)
        kept, missing = set(beside), max(0, count - len(self._free))
        others = (page for page in self.idle if page not in kept and not self.idle.spared(page))
        return len(list(itertools.islice(others, missing))) == missing

    def next_to_evict(self, count: int) -> list[int]:
        """The idle pages that taking `count` more would evict."""
        return self.idle.first(max(0, count - len(self._free)))

    def take(self) -> int:
        """Hold a free page, or else evict one."""
        page = heapq.heappop(self._free) if self._free else self.idle.pop()
        self.holders[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.idle.discard(page)
        self.holders[page] = self.holders.get(page, 0) + 1

    def drop(self, page: int, *, keep: bool) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        if keep:
            self.idle.touch(page)
        else:
            heapq.heappush(self._free, page)
