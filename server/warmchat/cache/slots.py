"""The cache for runners whose state cannot be paged: one slot for each session, whose number is its lease's page.

It has no lower tiers, and sessions share nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from warmchat.cache.disk.files import PageFiles
from warmchat.cache.interface import NO_SESSION, Allocation, CacheKey, Capabilities, TierUse, common_prefix

NAMELESS = "#"  # begins the name of an idle slot that has no session


@dataclass(frozen=True, slots=True)
class _Idle:
    slot: int
    cache_key: CacheKey
    tokens: Sequence[int]

    def is_usable_by(self, cache_key: CacheKey) -> bool:
        return self.cache_key.salt == cache_key.salt and self.cache_key.namespace == cache_key.namespace


class SlotCache:
    capabilities = Capabilities(can_rewind=False, can_share=False)
    memory = None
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
    def allocated(self) -> int:
        return sum(self._running.values())

    def add_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, context: int) -> None:
        raise TypeError("a slot cache has no pages to offload")

    def usage(self) -> tuple[TierUse, ...]:
        return ()

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        return None

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        return []

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        spared = self._attached - {cache_key.session} if cache_key.purpose == "background" else set()
        kept = sum(self._cost(idle) for session, idle in self._idle.items() if session in spared)
        if self.allocated + kept + len(tokens) + self._overhead > self._room:
            return None
        if idle := self._idle.pop(cache_key.session or self._nearest(tokens, cache_key), None):
            shared = common_prefix(idle.tokens, tokens[:-1]) if idle.is_usable_by(cache_key) else 0
            allocation = Allocation(cache_key, [idle.slot], self._rewind(idle.slot, shared))
        else:
            allocation = Allocation(cache_key, [next(self._slots)], 0)
        self.grow(allocation, len(tokens))
        return allocation

    def grow(self, allocation: Allocation, length: int) -> bool:
        slot, cost = allocation.pages[0], length + self._overhead
        spare = self._room - self.allocated + self._running.get(slot, 0) - cost
        if spare < 0:
            return False
        self._running[slot] = cost
        spare -= sum(map(self._cost, self._idle.values()))
        while spare < 0:
            session = min(self._idle, key=self._attached.__contains__)
            spare += self._cost(self._idle[session])
            self._evict(session)
        return True

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        twin = Allocation(allocation.cache_key, [next(self._slots)], allocation.reused)
        if not self.grow(twin, length + 1):
            return None
        self._clone(allocation.pages[0], twin.pages[0])
        return twin

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        slot = allocation.pages.pop()
        del self._running[slot]
        self._evict(name := allocation.cache_key.session or f"{NAMELESS}{slot}")
        if kept := self._rewind(slot, len(computed)):
            self._idle[name] = _Idle(slot, allocation.cache_key, computed[:kept])

    def set_attached(self, session: str, attached: bool) -> None:
        (self._attached.add if attached else self._attached.discard)(session)

    def forget(self, session: str) -> Future[None]:
        self._evict(session)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def free_idle(self) -> bool:
        older_half = sorted(self._idle, key=self._attached.__contains__)[: (len(self._idle) + 1) // 2]
        for session in older_half:
            self._evict(session)
        return bool(older_half)

    def poll(self) -> None:
        pass

    def clear(self) -> None:
        for slot in (*self._running, *(idle.slot for idle in self._idle.values())):
            self._rewind(slot, 0)
        self._running, self._idle = {}, {}

    def close(self) -> None:
        pass

    def _nearest(self, tokens: Sequence[int], cache_key: CacheKey) -> str:
        """The idle slot without a session that `tokens` go on from. One that they would mostly undo is left alone."""
        own = {
            name: idle
            for name, idle in self._idle.items()
            if name.startswith(NAMELESS) and idle.is_usable_by(cache_key)
        }
        shared = {name: common_prefix(idle.tokens, tokens) for name, idle in own.items()}
        worthwhile = (name for name, idle in own.items() if 2 * shared[name] >= len(idle.tokens))
        return max(worthwhile, key=shared.__getitem__, default=NO_SESSION)

    def _cost(self, idle: _Idle) -> int:
        return len(idle.tokens) + self._overhead

    def _evict(self, session: str) -> None:
        if idle := self._idle.pop(session, None):
            self._rewind(idle.slot, 0)
