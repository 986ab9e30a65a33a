"""Counts references to pages, and decides which page is evicted next."""

import heapq
import itertools
from collections.abc import Callable

from warmchat.cache.lru import LruOrder


class Allocator:
    """A page is free, held (it has references), or idle: it has none, but its KV is worth keeping."""

    def __init__(self, pages: int, is_protected: Callable[[int], bool]) -> None:
        self._free = list(range(pages))  # a heap: taking low pages first leaves the rest of the pool untouched
        self.idle = LruOrder(is_protected)
        self.ref_counts: dict[int, int] = {}  # of the held pages

    def can_take(self, count: int, reusing: list[int], *, evict_protected: bool = True) -> bool:
        """Whether `count` pages can be taken without evicting any of `reusing`."""
        if evict_protected:
            return count <= len(self._free) + len(self.idle) - sum(page in self.idle for page in reusing)
        kept, missing = set(reusing), max(0, count - len(self._free))
        evictable = (page for page in self.idle if page not in kept and not self.idle.is_protected(page))
        return len(list(itertools.islice(evictable, missing))) == missing

    def next_to_evict(self, count: int) -> list[int]:
        """The idle pages that taking `count` more would evict."""
        return self.idle.peek(max(0, count - len(self._free)))

    def take(self) -> int:
        """Hold a free page, or else evict an idle one and hold that."""
        page = heapq.heappop(self._free) if self._free else self.idle.pop()
        self.ref_counts[page] = 1
        return page

    def hold(self, page: int) -> None:
        self.idle.discard(page)
        self.ref_counts[page] = self.ref_counts.get(page, 0) + 1

    def release(self, page: int, *, keep: bool) -> None:
        """Drop one reference. After the last, the page is idle if `keep` is set, and otherwise free."""
        self.ref_counts[page] -= 1
        if self.ref_counts[page]:
            return
        del self.ref_counts[page]
        if keep:
            self.idle.touch(page)
        else:
            heapq.heappush(self._free, page)
