"""The cache for runners whose state cannot be paged: one slot for each session.

An allocation's only page is its slot's number. There are no lower tiers, and sessions share nothing.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from warmchat.cache.disk.files import PageFiles
from warmchat.cache.futures import all_done
from warmchat.cache.types import NO_SESSION, Allocation, CacheKey, Capabilities, TierUse, common_prefix

SESSIONLESS_PREFIX = "#"  # begins the name of an idle slot that has no session


@dataclass(frozen=True, slots=True)
class _IdleSlot:
    slot: int
    cache_key: CacheKey
    tokens: Sequence[int]

    def is_usable_by(self, cache_key: CacheKey) -> bool:
        return self.cache_key.salt == cache_key.salt and self.cache_key.namespace == cache_key.namespace


class SlotCache:
    capabilities = Capabilities(can_rewind=False, can_share=False)
    memory = saved_states = None
    is_restoring = False

    def __init__(
        self, tokens: int, overhead: int, rewind: Callable[[int, int], int], clone: Callable[[int, int], None]
    ) -> None:
        """`tokens` is the budget for all slots. Each costs its length plus `overhead`, its fixed state in tokens.

        `rewind(slot, length)` cuts a slot to at most `length` tokens and returns how many are left. At 0 it is freed.
        `clone(source, target)` copies a slot.
        """
        self.capacity = max(0, tokens - overhead)
        self._budget, self._overhead, self._rewind, self._clone = tokens, overhead, rewind, clone
        self._idle: dict[str, _IdleSlot] = {}  # by session, least recently used first
        self._running: dict[Allocation, int] = {}  # with the cost of each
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
        protected = self._attached - {cache_key.session} if cache_key.purpose in ("background", "spare") else set()
        kept = sum(self._cost(idle) for session, idle in self._idle.items() if session in protected)
        if self.allocated + kept + len(tokens) + self._overhead > self._budget:
            return None
        name = cache_key.session or self._best_sessionless_slot(tokens, cache_key)
        if idle := self._idle.pop(name, None):
            shared = common_prefix(idle.tokens, tokens[:-1]) if idle.is_usable_by(cache_key) else 0
            allocation = Allocation(cache_key, [idle.slot], self._rewind(idle.slot, shared))
        else:
            allocation = Allocation(cache_key, [next(self._slots)], 0)
        self.grow(allocation, len(tokens))
        return allocation

    def grow(self, allocation: Allocation, length: int) -> bool:
        cost = length + self._overhead
        free = self._budget - self.allocated + self._running.get(allocation, 0) - cost
        if free < 0:
            return False
        self._running[allocation] = cost
        free -= sum(map(self._cost, self._idle.values()))
        while free < 0:
            name = self._eviction_order()[0]
            free += self._cost(self._idle[name])
            self._evict(name)
        return True

    def plan_states(self, allocation: Allocation, tokens: Sequence[int], span: range, drafts: int = 0) -> None:
        return None

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        forked = Allocation(allocation.cache_key, [next(self._slots)], allocation.reused)
        if not self.grow(forked, length + 1):
            return None
        self._clone(allocation.pages[0], forked.pages[0])
        return forked

    def share(self, allocation: Allocation, computed: Sequence[int], length: int) -> int:
        return 0

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        slot = allocation.pages.pop()
        del self._running[allocation]
        if not allocation.cache_key.is_kept:
            self._rewind(slot, 0)
            return
        name = allocation.cache_key.session or f"{SESSIONLESS_PREFIX}{slot}"
        self._evict(name)
        if kept := self._rewind(slot, len(computed)):
            self._idle[name] = _IdleSlot(slot, allocation.cache_key, computed[:kept])

    def set_attached(self, session: str, attached: bool) -> None:
        if attached:
            self._attached.add(session)
        else:
            self._attached.discard(session)

    def forget(self, session: str) -> Future[None]:
        self._evict(session)
        for allocation in self._running:
            if allocation.cache_key.session == session:
                allocation.forget()
        return all_done([])

    def free_idle(self) -> bool:
        older_half = self._eviction_order()[: (len(self._idle) + 1) // 2]
        for name in older_half:
            self._evict(name)
        return bool(older_half)

    def set_writes_postponed(self, postponed: bool) -> None:
        pass

    def poll(self) -> None:
        pass

    def clear(self) -> None:
        for slot in [each.pages[0] for each in self._running] + [idle.slot for idle in self._idle.values()]:
            self._rewind(slot, 0)
        self._running, self._idle = {}, {}

    def close(self) -> None:
        pass

    def _best_sessionless_slot(self, tokens: Sequence[int], cache_key: CacheKey) -> str:
        """The name of the one that shares the longest prefix with `tokens`, or `NO_SESSION`, which names no slot.

        A slot that would lose more than half of its tokens is left alone, as it is probably another conversation's.
        """
        shared = {}
        for name, idle in self._idle.items():
            if name.startswith(SESSIONLESS_PREFIX) and idle.is_usable_by(cache_key):
                length = common_prefix(idle.tokens, tokens)
                if 2 * length >= len(idle.tokens):
                    shared[name] = length
        return max(shared, key=lambda name: shared[name], default=NO_SESSION)

    def _eviction_order(self) -> list[str]:
        """The idle slots' names, least recently used first, with those of attached sessions last."""
        return sorted(self._idle, key=lambda name: name in self._attached)

    def _cost(self, idle: _IdleSlot) -> int:
        return len(idle.tokens) + self._overhead

    def _evict(self, name: str) -> None:
        if idle := self._idle.pop(name, None):
            self._rewind(idle.slot, 0)
