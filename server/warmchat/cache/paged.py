"""The paged cache: sequences share whole pages by prefix, and get their own copy of a page that they will write.

It is for runners with one position regime, as shared and unsent pages are found without the claim's salt.
"""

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
from warmchat.cache.interface import NO_SESSION, Claim, Lease, PageMemory, Tier, TierUse, common_prefix
from warmchat.cache.prefix import ROOT, PrefixIndex, chain, follow, parent_for
from warmchat.cache.tiers import Resident, Stored, Tiers

EXPIRY_SECONDS = 600
MOST_RESERVE = 16384  # tokens


@dataclass(frozen=True, slots=True)
class _Unsent:
    """The KV of what a session has typed. It is in no index, so nothing else can find or copy it."""

    session: str
    tokens: list[int]  # from the start of the prompt
    depth: int  # of its first page
    pages: list[int]


class PagedCache:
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
    def leased(self) -> int:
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

    def look_for(self, tokens: Sequence[int], claim: Claim) -> Future[None] | None:
        return self._finder.look_for(tokens[:-1], claim) if self._finder else None

    def restore(self, tokens: Sequence[int], claim: Claim) -> list[Future[bool]]:
        while self._finder and not self._finder.found.empty():
            self.tiers.adopt(reversed(self._finder.found.get()))
        if not self.tiers.index.by_digest:
            return []
        indexes: list[PrefixIndex[Any]] = [self._index, self.tiers.index]
        found = follow(indexes, tokens[:-1], claim, self._size)
        nodes = [node for node, count in found if count > self._size // 4]  # fewer tokens are not worth a wait
        held = [node.page for node in nodes if isinstance(node, Resident)]
        if len(held) < len(nodes) and self._has_room(tokens, held, claim):
            for page in held:
                self._allocator.hold(page)
            nodes = [self._start_loading(node) if isinstance(node, Stored) else node for node in nodes]
            self._restores.append(nodes)
        return [node.loading for node in nodes if isinstance(node, Resident) and node.loading]

    def acquire(self, tokens: Sequence[int], claim: Claim) -> Lease | None:
        found = list(
            itertools.takewhile(lambda match: match[0].ready, follow([self._index], tokens[:-1], claim, self._size))
        )
        reused = sum(count for _, count in found)
        pages = [resident.page for resident, count in found if count == self._size]
        partial = found[-1][0] if reused % self._size else None
        unsent = self._unsent.get(claim.session)
        if unsent and unsent.depth <= len(pages) and (typed := common_prefix(unsent.tokens, tokens[:-1])) > reused:
            pages += unsent.pages[len(pages) - unsent.depth : self._pages_for(typed) - unsent.depth]
            reused, partial = typed, None
        if not self._has_room(tokens, pages, claim):
            return None
        for page in pages:
            self._allocator.hold(page)
        self._drop_unsent(claim.session)
        if claim.purpose == "turn":
            self._count_hits([resident for resident, _ in found], reused)
        lease = Lease(claim, pages, reused)
        if partial:
            lease.pages.append(self._writable(partial, reused % self._size, claim))
        self.grow(lease, len(tokens))
        self._rescue()
        return lease

    def grow(self, lease: Lease, length: int) -> bool:
        missing = self._pages_for(length) - len(lease.pages)
        if missing <= 0:
            return True
        if not self._allocator.has(missing, []):
            return False
        lease.pages += [self._take() for _ in range(missing)]
        return True

    def fork(self, lease: Lease, length: int) -> Lease | None:
        if not self._allocator.has(1, []):
            return None
        whole = lease.pages[: length // self._size]
        for page in whole:
            self._allocator.hold(page)
        own = self._take()
        if length % self._size:
            self.memory.copy(lease.pages[len(whole)], own)
        return Lease(lease.claim, [*whole, own], lease.reused)

    def release(self, lease: Lease, computed: Sequence[int]) -> None:
        (self._keep_unsent if lease.claim.purpose == "unsent" else self._publish)(lease, computed)
        # Last page first: a page is then always evicted before the pages that lead to it.
        while lease.pages:
            self._drop(lease.pages.pop())
        self._rescue()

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

    def shed(self) -> bool:
        return False  # the pool is one block, which is never given back

    def tend(self) -> None:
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

    def _has_room(self, tokens: Sequence[int], pages: list[int], claim: Claim) -> bool:
        return self._allocator.has(self._pages_for(len(tokens)) - len(pages), pages, gently=claim.purpose == "spare")

    def _is_spared(self, page: int) -> bool:
        content = self._pages[page]
        return isinstance(content, _Unsent) or not self._attached.isdisjoint(content.sessions)

    def _count_hits(self, found: list[Resident], reused: int) -> None:
        restored = [resident for resident in found if resident.origin != "device"]
        self._hits["device"] += self._pages_for(reused) - len(restored)
        for resident in restored:
            self._hits[resident.origin] += 1
            resident.origin = "device"

    def _start_loading(self, stored: Stored) -> Resident:
        resident = Resident(stored.parent, stored.tokens, stored.digest, stored.depth, set(stored.sessions))
        resident.page, resident.origin = self._take(), "host" if stored in self.tiers.host else "disk"
        resident.loading = self.tiers.load(stored, resident.page)
        self._add(resident)
        return resident

    def _rescue(self) -> None:
        doomed = (self._pages[page] for page in self._allocator.doomed(self._reserve))
        self.tiers.rescue([content for content in doomed if isinstance(content, Resident)])

    def _writable(self, resident: Resident, shared: int, claim: Claim) -> int:
        """A page of the sequence's own that begins with the first `shared` tokens of `resident`."""
        is_own = resident.sessions == {claim.session} and resident.page not in self._allocator.holders
        if is_own and claim.session != NO_SESSION and shared == len(resident.tokens) and claim.purpose != "unsent":
            # The usual follow-up: it only appends to its own last page.
            self._allocator.hold(resident.page)
            self._empty(resident.page)
            return resident.page
        page = self._take()
        if page != resident.page:  # a full pool may evict the very page that is wanted
            self.memory.copy(resident.page, page)
        return page

    def _publish(self, lease: Lease, computed: Sequence[int]) -> None:
        claim, previous, kept = lease.claim, ROOT, []
        for depth in range(self._pages_for(len(computed))):
            tokens = list(computed[depth * self._size : (depth + 1) * self._size])
            parent = parent_for(claim, previous, depth, self._size)
            resident = self._index.by_digest.get(previous := chain(parent, tokens))
            session = NO_SESSION if depth < claim.shared // self._size else claim.session
            if resident:
                # Keep the page that is already known, in place of ours if they differ.
                self._allocator.hold(resident.page)
                self._drop(lease.pages[depth])
                lease.pages[depth], resident.used = resident.page, time.time()
                resident.sessions.add(session)
            elif lease.pages[depth] in self._pages:  # the tokens end inside a page that was only borrowed
                break
            else:
                self._add(resident := Resident(parent, tokens, previous, depth, {session}, page=lease.pages[depth]))
                if outgrown := self._index.outgrown_by(resident):
                    self._free(outgrown.page)
            kept.append(resident)
        self.tiers.keep([resident for resident in kept if resident.ready], claim.session)

    def _keep_unsent(self, lease: Lease, computed: Sequence[int]) -> None:
        session, filled = lease.claim.session, lease.pages[: self._pages_for(len(computed))]
        borrowed = (
            depth + 1 for depth, page in enumerate(filled) if page in self._pages or self._allocator.holders[page] > 1
        )
        pages = filled[(depth := max(borrowed, default=0)) :]
        unsent = self._unsent[session] = _Unsent(session, list(computed), depth, pages)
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
