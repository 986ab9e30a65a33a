"""Limits on sockets, turns and large transfers."""

import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

from warmchat.protocol.errors import Refusal
from warmchat.settings import Settings
from warmchat.store.interface import SessionKey
from warmchat.workers import OwnerLimit

Key = TypeVar("Key")

MAX_DOWNLOADS = 2  # exports and large snapshots that one identity receives at once; more of them wait
MAX_SEARCHES = 2  # likewise
MAX_UPLOADS = 8  # likewise, large request bodies that it sends
MAX_FILES = 2  # likewise, files that it uploads to be read, which can be far larger


def _decrease(counts: Counter[Key], key: Key) -> bool:
    """Decrement a count, and return whether it has reached 0."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
    return key not in counts


class Quota:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sockets: Counter[str] = Counter()
        self._turns: Counter[str] = Counter()
        self._holds: Counter[SessionKey] = Counter()
        self.downloads = OwnerLimit(MAX_DOWNLOADS)
        self.searches = OwnerLimit(MAX_SEARCHES)
        self.uploads = OwnerLimit(MAX_UPLOADS)
        self.files = OwnerLimit(MAX_FILES)

    @property
    def busy(self) -> bool:
        return bool(self._holds)

    @property
    def open_sockets(self) -> int:
        return self._sockets.total()

    @contextmanager
    def socket(self, owner: str) -> Iterator[None]:
        if self._sockets[owner] >= self._settings.max_sockets:
            raise Refusal("rate_limited", f"you have {self._sockets[owner]} sockets open (--max-sockets)")
        self._sockets[owner] += 1
        try:
            yield
        finally:
            _decrease(self._sockets, owner)

    def request(self, owner: str) -> AbstractContextManager[None]:
        """Hold a turn's slot for work that has no session. No real session's id has a space."""
        return self.turn(SessionKey(owner, f" {secrets.token_hex(8)}"))

    @contextmanager
    def turn(self, key: SessionKey, *, accepted: bool = False) -> Iterator[None]:
        """Hold a turn's slot.

        Nested holds for one session count once. A turn that was `accepted` earlier is never refused.
        """
        if key not in self._holds:
            if not accepted and self._turns[key.owner] >= self._settings.max_turns:
                raise Refusal("rate_limited", f"you have {self._turns[key.owner]} turns running (--max-turns)")
            if not accepted and len(self._holds) >= self._settings.max_queue:
                raise Refusal("overloaded", f"the server has {len(self._holds)} turns in hand (--max-queue)")
            self._turns[key.owner] += 1
        self._holds[key] += 1
        try:
            yield
        finally:
            if _decrease(self._holds, key):
                _decrease(self._turns, key.owner)
