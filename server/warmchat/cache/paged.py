"""The paged cache: sequences share whole pages by prefix, and get their own copy of a page that they will write."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from warmchat.cache.allocator import Allocator
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.disk.finder import Finder
from warmchat.cache.interface import (
    NO_SESSION,
    Allocation,
    CacheKey,
    Capabilities,
    PageMemory,
    Tier,
    TierUse,
    common_prefix,
)
from warmchat.cache.prefix import PrefixIndex, chain, follow, parent_for, root_digest
from warmchat.cache.tiers import Offloaded, Resident, Tiers

EXPIRY_SECONDS = 600
MOST_RESERVE = 16384  # tokens


@dataclass(frozen=True, slots=True)
class _Unsent:
    """The KV of what a session has typed. It is in no index, so nothing else can find or copy it."""

    session: str
    namespace: int
    tokens: list[int]  # from the start of the prompt
    depth: int  # of its first page
    pages: list[int]


class PagedCache:
    capabilities = Capabilities(can_rewind=True, can_share=True)

    def __init__(self, pages: int, memory: PageMemory) -> None:
        self.memory, self._size = memory, memory.page_size
        self.capacity = pages * self._size
        self._attached: set[str] = set()
        self.tiers = Tiers(memory, self._attached)
        self._finder: Finder | None = None
        self._reserve = 0  # pages, next in line for eviction, whose copies are made without delay
        self._pages: dict[int, Resident | _Unsent] = {}
        self._restores: list[list[Resident]] = []  # chains that are held while some of their pages load
        self._swept = 0.0
        self._hits: Counter[Tier] = Counter()
        self.clear()

    def add_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, context: int) -> None:
        self.tiers = Tiers(self.memory, self._attached, host_pages, files, disk_pages)
        self._reserve = min(self._pages_for(min(context, MOST_RESERVE)), -(-host_pages // 2) or disk_pages)
        self._finder = Finder(files, self._size, self._is_known) if files and disk_pages else None

    def clear(self) -> None:
        wait([resident.loading for nodes in self._restores for resident in nodes if resident.loading])
        for content in self._pages.values():
            if isinstance(content, Resident):
                content.live = False
        self._allocator = Allocator(self.capacity // self._size, self._is_spared)
        self._index: PrefixIndex[Resident] = PrefixIndex()
        self._unsent: dict[str, _Unsent] = {}
        self._pages, self._restores = {}, []

    @property
    def allocated(self) -> int:
        return len(self._allocator.holders) * self._size

    @property
    def is_restoring(self) -> bool:
        return bool(self._restores)

    def usage(self) -> tuple[TierUse, ...]:
        allocator, tiers, hits = self._allocator, self.tiers, self._hits
        filled = len(allocator.holders) + len(allocator.idle)
        return (
            TierUse("device", filled, self.capacity // self._size, hits["device"]),
            TierUse("host", len(tiers.host), tiers.host_pages, hits["host"]),
            TierUse("disk", len(tiers.disk), tiers.disk_pages, hits["disk"]),
        )

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        return self._finder.find_on_disk(tokens[:-1], cache_key) if self._finder else None

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        while self._finder and not self._finder.found.empty():
            self.tiers.adopt(reversed(self._finder.found.get()))
        if not self.tiers.index.by_digest:
            return []
        indexes: list[PrefixIndex[Any]] = [self._index, self.tiers.index]
        found = follow(indexes, tokens[:-1], cache_key, self._size)
        nodes = [node for node, count in found if count > self._size // 4]  # fewer tokens are not worth a wait
        held = [node.page for node in nodes if isinstance(node, Resident)]
        if len(held) < len(nodes) and self._has_room(tokens, held, cache_key):
            for page in held:
                self._allocator.hold(page)
            nodes = [self._start_loading(node) if isinstance(node, Offloaded) else node for node in nodes]
            self._restores.append(nodes)
        return [node.loading for node in nodes if isinstance(node, Resident) and node.loading]

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        found = list(
            itertools.takewhile(lambda match: match[0].ready, follow([self._index], tokens[:-1], cache_key, self._size))
        )
        reused = sum(count for _, count in found)
        pages = [resident.page for resident, count in found if count == self._size]
        partial = found[-1][0] if reused % self._size else None
        unsent = self._unsent.get(cache_key.session)
        if unsent and unsent.namespace != cache_key.namespace:
            unsent = None
        if unsent and unsent.depth <= len(pages) and (typed := common_prefix(unsent.tokens, tokens[:-1])) > reused:
            pages += unsent.pages[len(pages) - unsent.depth : self._pages_for(typed) - unsent.depth]
            reused, partial = typed, None
        if not self._has_room(tokens, pages, cache_key):
            return None
        for page in pages:
            self._allocator.hold(page)
        self._drop_unsent(cache_key.session)
        if cache_key.purpose == "turn":
            self._count_hits([resident for resident, _ in found], reused)
        allocation = Allocation(cache_key, pages, reused)
        if partial:
            allocation.pages.append(self._writable(partial, reused % self._size, cache_key))
        self.grow(allocation, len(tokens))
        self._offload()
        return allocation

    def grow(self, allocation: Allocation, length: int) -> bool:
        missing = self._pages_for(length) - len(allocation.pages)
        if missing <= 0:
            return True
        if not self._allocator.has(missing, []):
            return False
        allocation.pages += [self._take() for _ in range(missing)]
        return True

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        if not self._allocator.has(1, []):
            return None
        whole = allocation.pages[: length // self._size]
        for page in whole:
            self._allocator.hold(page)
        own = self._take()
        if length % self._size:
            self.memory.copy(allocation.pages[len(whole)], own)
        return Allocation(allocation.cache_key, [*whole, own], allocation.reused)

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        (self._keep_unsent if allocation.cache_key.purpose == "unsent" else self._publish)(allocation, computed)
        # Last page first: a page is then always evicted before the pages that lead to it.
        while allocation.pages:
            self._drop(allocation.pages.pop())
        self._offload()

    def set_attached(self, session: str, attached: bool) -> None:
        if attached:
            self._attached.add(session)
            return
        self._attached.discard(session)
        self._drop_unsent(session)
        for order in (self._allocator.idle, self.tiers.host, self.tiers.disk):
            order.reconsider()

    def forget(self, session: str) -> Future[None]:
        self._drop_unsent(session)
        for resident in [resident for resident in self._index.by_digest.values() if session in resident.sessions]:
            resident.sessions.remove(session)
            if not resident.sessions:
                self._free(resident.page)
        return self.tiers.forget(session)

    def free_idle(self) -> bool:
        return False  # the pool is one block, which is never given back

    def poll(self) -> None:
        for nodes in [
            nodes for nodes in self._restores if all(not node.loading or node.loading.done() for node in nodes)
        ]:
            self._restores.remove(nodes)
            for resident in reversed(nodes):
                if resident.ready:
                    resident.loading = None
                elif resident.live:
                    self._empty(resident.page)
                    self.tiers.discard(resident.digest)
                self._drop(resident.page)
        if (now := time.time()) - self._swept > EXPIRY_SECONDS:
            self._swept = now
            self.tiers.expire(now)
            for resident in [resident for resident in self._index.by_digest.values() if resident.has_expired(now)]:
                self._free(resident.page)

    def close(self) -> None:
        if self._finder:
            self._finder.close()
        self.tiers.close()

    def _is_known(self, digest: bytes) -> bool:
        """Other threads ask too. An answer that is out of date costs only time."""
        return digest in self._index.by_digest or digest in self.tiers.index.by_digest

    def _pages_for(self, length: int) -> int:
        return -(-length // self._size)

    def _has_room(self, tokens: Sequence[int], pages: list[int], cache_key: CacheKey) -> bool:
        return self._allocator.has(
            self._pages_for(len(tokens)) - len(pages), pages, gently=cache_key.purpose == "background"
        )

    def _is_spared(self, page: int) -> bool:
        content = self._pages[page]
        return isinstance(content, _Unsent) or not self._attached.isdisjoint(content.sessions)

    def _count_hits(self, found: list[Resident], reused: int) -> None:
        restored = [resident for resident in found if resident.origin != "device"]
        self._hits["device"] += self._pages_for(reused) - len(restored)
        for resident in restored:
            self._hits[resident.origin] += 1
            resident.origin = "device"

    def _start_loading(self, offloaded: Offloaded) -> Resident:
        resident = Resident(
            offloaded.parent, offloaded.tokens, offloaded.digest, offloaded.depth, set(offloaded.sessions)
        )
        resident.page, resident.origin = self._take(), "host" if offloaded in self.tiers.host else "disk"
        resident.loading = self.tiers.load(offloaded, resident.page)
        self._add(resident)
        return resident

    def _offload(self) -> None:
        next_to_evict = (self._pages[page] for page in self._allocator.next_to_evict(self._reserve))
        self.tiers.offload([content for content in next_to_evict if isinstance(content, Resident)])

    def _writable(self, resident: Resident, shared: int, cache_key: CacheKey) -> int:
        """A page of the sequence's own that begins with the first `shared` tokens of `resident`."""
        is_own = resident.sessions == {cache_key.session} and resident.page not in self._allocator.holders
        if (
            is_own
            and cache_key.session != NO_SESSION
            and shared == len(resident.tokens)
            and cache_key.purpose != "unsent"
        ):
            # The usual follow-up: it only appends to its own last page.
            self._allocator.hold(resident.page)
            self._empty(resident.page)
            return resident.page
        page = self._take()
        if page != resident.page:  # a full pool may evict the very page that is wanted
            self.memory.copy(resident.page, page)
        return page

    def _publish(self, allocation: Allocation, computed: Sequence[int]) -> None:
        cache_key, previous, kept = allocation.cache_key, root_digest(allocation.cache_key), []
        for depth in range(self._pages_for(len(computed))):
            tokens = list(computed[depth * self._size : (depth + 1) * self._size])
            parent = parent_for(cache_key, previous, depth, self._size)
            resident = self._index.by_digest.get(previous := chain(parent, tokens))
            session = NO_SESSION if depth < cache_key.shared_length // self._size else cache_key.session
            if resident:
                # Keep the page that is already known, in place of ours if they differ.
                self._allocator.hold(resident.page)
                self._drop(allocation.pages[depth])
                allocation.pages[depth], resident.used = resident.page, time.time()
                resident.sessions.add(session)
            elif allocation.pages[depth] in self._pages:  # the tokens end inside a page that was only borrowed
                break
            else:
                self._add(
                    resident := Resident(parent, tokens, previous, depth, {session}, page=allocation.pages[depth])
                )
                if outgrown := self._index.outgrown_by(resident):
                    self._free(outgrown.page)
            kept.append(resident)
        self.tiers.keep([resident for resident in kept if resident.ready], cache_key.session)

    def _keep_unsent(self, allocation: Allocation, computed: Sequence[int]) -> None:
        session, filled = allocation.cache_key.session, allocation.pages[: self._pages_for(len(computed))]
        borrowed = (
            depth + 1 for depth, page in enumerate(filled) if page in self._pages or self._allocator.holders[page] > 1
        )
        pages = filled[(depth := max(borrowed, default=0)) :]
        unsent = self._unsent[session] = _Unsent(session, allocation.cache_key.namespace, list(computed), depth, pages)
        self._pages |= dict.fromkeys(pages, unsent)

    def _drop_unsent(self, session: str) -> None:
        if unsent := self._unsent.pop(session, None):
            for page in unsent.pages:
                self._allocator.hold(page)
                del self._pages[page]
                self._drop(page)

    def _add(self, resident: Resident) -> None:
        self._index.add(resident)
        self._pages[resident.page] = resident

    def _take(self) -> int:
        page = self._allocator.take()
        content = self._pages.get(page)
        if isinstance(content, Resident):
            self.tiers.let_go(content)
        self._empty(page)
        return page

    def _empty(self, page: int) -> None:
        """Forget what a held page holds."""
        content = self._pages.get(page)
        if isinstance(content, _Unsent):
            self._drop_unsent(content.session)
        elif content:
            content.live = False
            self._index.remove(content)
            del self._pages[page]

    def _free(self, page: int) -> None:
        self._allocator.hold(page)
        self._empty(page)
        self._drop(page)

    def _drop(self, page: int) -> None:
        self._allocator.drop(page, keep=page in self._pages)
