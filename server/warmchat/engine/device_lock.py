"""Lets several models take turns on one device, so that together they use no more CPU threads than one does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class DeviceLock:
    """Turns are given in the order asked for. With a plain lock, an engine that steps in a loop could keep it."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._next_ticket = self._current_ticket = 0
        self._replying: set[object] = set()

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._changed:
            ticket, self._next_ticket = self._next_ticket, self._next_ticket + 1
            self._changed.wait_for(lambda: self._current_ticket == ticket)
        try:
            yield
        finally:
            with self._changed:
                self._current_ticket += 1
                self._changed.notify_all()

    def set_replying(self, user: object, is_replying: bool) -> None:
        if is_replying:
            self._replying.add(user)
        else:
            self._replying.discard(user)

    def has_other_replies(self, user: object) -> bool:
        """If so, the user should keep its turns short."""
        return len(self._replying) > (user in self._replying)
