"""The cache for runners whose state cannot be paged: one slot for each session, whose number is its lease's page.

It has no lower tiers, and sessions share nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from warmchat.cache.interface import NO_SESSION, Claim, Lease, TierUse, common_prefix

NAMELESS = "#"  # begins the name of an idle slot that has no session


@dataclass(frozen=True, slots=True)
class _Idle:
    slot: int
    salt: bytes
    tokens: Sequence[int]


class SlotCache:
    is_restoring = False

    def __init__(
        self, tokens: int, overhead: int, rewind: Callable[[int, int], int], clone: Callable[[int, int], None]
    ) -> None:
        """A slot costs its tokens plus `overhead`.

        `rewind(slot, length)` cuts a slot to at most `length` tokens and returns how many are left. At 0 it is freed.
        `clone(source, target)` copies a slot.
        """
        self.capacity = max(0, tokens - overhead)
        self._room, self._overhead, self._rewind, self._clone = tokens, overhead, rewind, clone
        self._idle: dict[str, _Idle] = {}  # by session, least recently used first
        self._running: dict[int, int] = {}  # each slot's cost
        self._attached: set[str] = set()
        self._slots = itertools.count()

    @property
    def leased(self) -> int:
        return sum(self._running.values())

    def usage(self) -> tuple[TierUse, ...]:
        return ()

    def look_for(self, tokens: Sequence[int], claim: Claim) -> Future[None] | None:
        return None

    def restore(self, tokens: Sequence[int], claim: Claim) -> list[Future[bool]]:
        return []

    def acquire(self, tokens: Sequence[int], claim: Claim) -> Lease | None:
        spared = self._attached - {claim.session} if claim.purpose == "spare" else set()
        kept = sum(self._cost(idle) for session, idle in self._idle.items() if session in spared)
        if self.leased + kept + len(tokens) + self._overhead > self._room:
            return None
        if idle := self._idle.pop(claim.session or self._nearest(tokens, claim), None):
            shared = common_prefix(idle.tokens, tokens[:-1]) if idle.salt == claim.salt else 0
            lease = Lease(claim, [idle.slot], self._rewind(idle.slot, shared))
        else:
            lease = Lease(claim, [next(self._slots)], 0)
        self.grow(lease, len(tokens))
        return lease

    def grow(self, lease: Lease, length: int) -> bool:
        slot, cost = lease.pages[0], length + self._overhead
        spare = self._room - self.leased + self._running.get(slot, 0) - cost
        if spare < 0:
            return False
        self._running[slot] = cost
        spare -= sum(map(self._cost, self._idle.values()))
        while spare < 0:
            session = min(self._idle, key=self._attached.__contains__)
            spare += self._cost(self._idle[session])
            self._evict(session)
        return True

    def fork(self, lease: Lease, length: int) -> Lease | None:
        twin = Lease(lease.claim, [next(self._slots)], lease.reused)
        if not self.grow(twin, length + 1):
            return None
        self._clone(lease.pages[0], twin.pages[0])
        return twin

    def release(self, lease: Lease, computed: Sequence[int]) -> None:
        slot = lease.pages.pop()
        del self._running[slot]
        self._evict(name := lease.claim.session or f"{NAMELESS}{slot}")
        if kept := self._rewind(slot, len(computed)):
            self._idle[name] = _Idle(slot, lease.claim.salt, computed[:kept])

    def set_attached(self, session: str, attached: bool) -> None:
        (self._attached.add if attached else self._attached.discard)(session)

    def forget(self, session: str) -> Future[None]:
        self._evict(session)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def shed(self) -> bool:
        older_half = sorted(self._idle, key=self._attached.__contains__)[: (len(self._idle) + 1) // 2]
        for session in older_half:
            self._evict(session)
        return bool(older_half)

    def tend(self) -> None:
        pass

    def clear(self) -> None:
        for slot in (*self._running, *(idle.slot for idle in self._idle.values())):
            self._rewind(slot, 0)
        self._running, self._idle = {}, {}

    def close(self) -> None:
        pass

    def _nearest(self, tokens: Sequence[int], claim: Claim) -> str:
        """The idle slot without a session that `tokens` go on from. One that they would mostly undo is left alone."""
        own = {name: idle for name, idle in self._idle.items() if name.startswith(NAMELESS) and idle.salt == claim.salt}
        shared = {name: common_prefix(idle.tokens, tokens) for name, idle in own.items()}
        worthwhile = (name for name, idle in own.items() if 2 * shared[name] >= len(idle.tokens))
        return max(worthwhile, key=shared.__getitem__, default=NO_SESSION)

    def _cost(self, idle: _Idle) -> int:
        return len(idle.tokens) + self._overhead

    def _evict(self, session: str) -> None:
        if idle := self._idle.pop(session, None):
            self._rewind(idle.slot, 0)
