"""A bounded cache of values that hold users' text."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

Value = TypeVar("Value")

ENTRY_SIZE = 256  # what each value counts for, besides its own size


class OwnerCache(Generic[Value]):
    """Each identity finds only its own values. Any thread may use it."""

    def __init__(self, capacity: int, size_of: Callable[[Value], int]) -> None:
        self._values: LRUCache[tuple[str, Hashable], Value] = LRUCache(
            capacity, lambda each: ENTRY_SIZE + size_of(each)
        )
        self._lock = threading.Lock()

    def get(self, owner: str, key: Hashable) -> Value | None:
        with self._lock:
            return self._values.get((owner, key))

    def put(self, owner: str, key: Hashable, value: Value) -> None:
        with self._lock:
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[owner, key] = value

    def forget(self, owner: str) -> None:
        with self._lock:
            for key in [key for key in self._values if key[0] == owner]:
                del self._values[key]
