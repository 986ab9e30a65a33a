"""The order in which things are given up."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Recency(Generic[Item]):
    """Least recently used first, except that those which `spared` says yes to go after all others."""

    def __init__(self, spared: Callable[[Item], bool]) -> None:
        self.spared = spared
        self._queue: OrderedDict[Item, None] = OrderedDict()
        self._passed: OrderedDict[Item, None] = OrderedDict()  # were at the front, and were spared

    def __len__(self) -> int:
        return len(self._queue) + len(self._passed)

    def __contains__(self, item: Item) -> bool:
        return item in self._queue or item in self._passed

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain(self._queue, self._passed)

    def touch(self, item: Item) -> None:
        self.discard(item)
        self._queue[item] = None

    def discard(self, item: Item) -> None:
        self._queue.pop(item, None)
        self._passed.pop(item, None)

    def pop(self) -> Item:
        while self._queue:
            item = self._queue.popitem(last=False)[0]
            if not self.spared(item):
                return item
            self._passed[item] = None
        return self._passed.popitem(last=False)[0]

    def first(self, count: int) -> list[Item]:
        """Those that `pop` would give next."""
        items: list[Item] = []
        passed: list[Item] = []
        for item in self._queue:
            if len(items) == count:
                break
            (passed if self.spared(item) else items).append(item)
        for item in passed:
            self._passed[item] = self._queue.pop(item)
        return [*items, *itertools.islice(self._passed, count - len(items))]

    def reconsider(self) -> None:
        """Call it when `spared` may have changed its mind."""
        while self._passed:
            item = self._passed.popitem()[0]
            self._queue[item] = None
            self._queue.move_to_end(item, last=False)
