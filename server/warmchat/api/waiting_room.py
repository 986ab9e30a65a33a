"""Limits the sockets that have not shown a token yet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

MAX_UNIDENTIFIED = 1024


class WaitingRoom:
    """When it is full, the socket that has waited longest leaves. Refusing the newest would lock real clients out."""

    def __init__(self) -> None:
        self._waiting: dict[object, Callable[[], None]] = {}

    @contextmanager
    def seat(self, turn_away: Callable[[], None]) -> Iterator[None]:
        if len(self._waiting) >= MAX_UNIDENTIFIED:
            self._waiting.pop(next(iter(self._waiting)))()
        self._waiting[ticket := object()] = turn_away
        try:
            yield
        finally:
            self._waiting.pop(ticket, None)
