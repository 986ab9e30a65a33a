"""The cache for runners whose state cannot be paged: one slot for each session, whose number is its lease's page."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warmchat.cache.interface import Lease, common_prefix


@dataclass(frozen=True, slots=True)
class _Idle:
    slot: int
    salt: bytes
    tokens: Sequence[int]


class SlotCache:
    def __init__(self, tokens: int, overhead: int, rewind: Callable[[int, int], int]) -> None:
        """A slot costs its tokens plus `overhead`.

        `rewind(slot, length)` cuts a slot to at most `length` tokens and returns how many are left. At 0 it is freed.
        """
        self.capacity = max(0, tokens - overhead)
        self._room, self._overhead, self._rewind = tokens, overhead, rewind
        self._idle: dict[str, _Idle] = {}  # by session, least recently used first
        self._running: dict[int, int] = {}  # each slot's cost
        self._slots = itertools.count()

    @property
    def leased(self) -> int:
        return sum(self._running.values())

    def acquire(self, tokens: Sequence[int], salt: bytes, session: str) -> Lease | None:
        if self.leased + len(tokens) + self._overhead > self._room:
            return None
        if idle := self._idle.pop(session, None):
            shared = common_prefix(idle.tokens, tokens[:-1]) if idle.salt == salt else 0
            lease = Lease(salt, session, [idle.slot], self._rewind(idle.slot, shared))
        else:
            lease = Lease(salt, session, [next(self._slots)], 0)
        self.grow(lease, len(tokens))
        return lease

    def grow(self, lease: Lease, length: int) -> bool:
        slot, cost = lease.pages[0], length + self._overhead
        spare = self._room - self.leased + self._running.get(slot, 0) - cost
        if spare < 0:
            return False
        self._running[slot] = cost
        spare -= sum(len(idle.tokens) + self._overhead for idle in self._idle.values())
        while spare < 0:
            session, oldest = next(iter(self._idle.items()))
            spare += len(oldest.tokens) + self._overhead
            self.forget(session)
        return True

    def release(self, lease: Lease, computed: Sequence[int]) -> None:
        slot = lease.pages.pop()
        del self._running[slot]
        self.forget(lease.session)
        if kept := self._rewind(slot, len(computed)):
            self._idle[lease.session] = _Idle(slot, lease.salt, computed[:kept])

    def clear(self) -> None:
        for slot in (*self._running, *(idle.slot for idle in self._idle.values())):
            self._rewind(slot, 0)
        self._running, self._idle = {}, {}

    def forget(self, session: str) -> None:
        if idle := self._idle.pop(session, None):
            self._rewind(idle.slot, 0)
