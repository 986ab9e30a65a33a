"""The eviction order that every tier uses."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class LruOrder(Generic[Item]):
    """Least recently used first, except that protected items go after all others."""

    def __init__(self, is_protected: Callable[[Item], bool]) -> None:
        self.is_protected = is_protected
        self._queue: OrderedDict[Item, None] = OrderedDict()
        self._skipped: OrderedDict[Item, None] = OrderedDict()  # were protected when they reached the queue's front

    def __len__(self) -> int:
        return len(self._queue) + len(self._skipped)

    def __contains__(self, item: Item) -> bool:
        return item in self._queue or item in self._skipped

    def __iter__(self) -> Iterator[Item]:
        return itertools.chain(self._queue, self._skipped)

    def touch(self, item: Item) -> None:
        """Add the item, or move it, to be the most recently used."""
        self.discard(item)
        self._queue[item] = None

    def discard(self, item: Item) -> None:
        self._queue.pop(item, None)
        self._skipped.pop(item, None)

    def pop(self) -> Item:
        while self._queue:
            item, _ = self._queue.popitem(last=False)
            if not self.is_protected(item):
                return item
            self._skipped[item] = None
        item, _ = self._skipped.popitem(last=False)
        return item

    def peek(self, count: int) -> list[Item]:
        """The items that `pop` would return next."""
        items: list[Item] = []
        protected: list[Item] = []
        for item in self._queue:
            if len(items) == count:
                break
            if self.is_protected(item):
                protected.append(item)
            else:
                items.append(item)
        for item in protected:  # so that later calls need not scan them again
            self._skipped[item] = self._queue.pop(item)
        return [*items, *itertools.islice(self._skipped, count - len(items))]

    def recheck_protected(self) -> None:
        """Call it when an item may have lost its protection."""
        while self._skipped:
            item, _ = self._skipped.popitem()
            self._queue[item] = None
            self._queue.move_to_end(item, last=False)
