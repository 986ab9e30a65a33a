"""The paged KV cache. Sequences share whole pages by prefix, and get their own copy of a page that they will write."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from warmchat.cache.device import DevicePage
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.pool import TieredPool
from warmchat.cache.prefix import (
    Match,
    Node,
    match_prefix,
    page_digest,
    page_session,
    root_digest,
    salted_parent,
    whole_pages,
)
from warmchat.cache.saved_states import SavedStates
from warmchat.cache.types import NO_SESSION, Allocation, CacheKey, Capabilities, PageMemory, StatePlan, common_prefix

MAX_OFFLOAD_AHEAD_TOKENS = 16384


class _Reuse(NamedTuple):
    """The KV on the device that some tokens begin with."""

    length: int
    pages: list[int]  # that can be held as they are
    partial: Match[DevicePage] | None  # the page after those, which the sequence needs a copy of
    indexed: list[DevicePage]


class PagedCache(TieredPool):
    """See `Cache` for what its methods promise."""

    capabilities = Capabilities(can_rewind=True, can_share=True)
    saved_states: SavedStates | None = None

    def __init__(self, pages: int, memory: PageMemory) -> None:
        super().__init__(pages, memory)
        self.capacity = pages * self._page_size
        self._allocations: set[Allocation] = set()  # not yet released

    def add_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, context: int) -> None:
        # Enough for the longest prompt to evict no page without a copy.
        self._open_tiers(host_pages, files, disk_pages, self.device.pages_for(min(context, MAX_OFFLOAD_AHEAD_TOKENS)))

    @property
    def allocated(self) -> int:
        return len(self.device.allocator.ref_counts) * self._page_size

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        return self._restorer.find_on_disk(tokens, cache_key)

    def restore(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        return self._restorer.start(tokens, cache_key)

    def acquire(self, tokens: Sequence[int], cache_key: CacheKey) -> Allocation | None:
        return self._acquire(tokens, len(tokens) - 1, cache_key)

    def plan_states(
        self, allocation: Allocation, tokens: Sequence[int], span: range, drafts: int = 0
    ) -> StatePlan | None:
        return None

    def grow(self, allocation: Allocation, length: int) -> bool:
        missing = self.device.pages_for(length) - len(allocation.pages)
        if missing <= 0:
            return True
        if not self.device.allocator.can_take(missing, []):
            return False
        allocation.pages += [self.device.take() for _ in range(missing)]
        return True

    def fork(self, allocation: Allocation, length: int) -> Allocation | None:
        if not self.device.allocator.can_take(1, []):
            return None
        full_pages = allocation.pages[: length // self._page_size]
        for page in full_pages:
            self.device.hold(page)
        last_page = self.device.take()
        if length % self._page_size:
            self.memory.copy(allocation.pages[len(full_pages)], last_page)
        forked = Allocation(allocation.cache_key, [*full_pages, last_page], allocation.reused)
        self._allocations.add(forked)
        return forked

    def share(self, allocation: Allocation, computed: Sequence[int], length: int) -> int:
        device, size, cache_key = self.device, self._page_size, allocation.cache_key
        if not cache_key.is_shareable:
            return 0
        # Only whole pages, as the sequence still writes to its last. They go to the lower tiers when it is released.
        for whole in whole_pages(computed[: device.pages_for(length) * size], cache_key, size):
            page = allocation.pages[whole.depth]
            if whole.digest not in device.index.by_digest and page not in device.contents:
                self._index(
                    DevicePage(whole.parent, whole.tokens, whole.digest, whole.depth, whole.sessions, page=page)
                )
        return length if length // size > len(computed) // size else 0

    def release(self, allocation: Allocation, computed: Sequence[int]) -> None:
        self._allocations.discard(allocation)
        if not allocation.cache_key.is_kept:
            computed = []
        if allocation.cache_key.purpose == "unsent":
            self.device.keep_unsent(allocation.cache_key, computed, allocation.pages)
        else:
            self._publish(allocation, computed)
        # Last page first: a page is then always evicted before the pages that lead to it.
        while allocation.pages:
            self.device.release(allocation.pages.pop())
        self._offload()

    def forget(self, session: str) -> Future[None]:
        return self._drop(session, self._pages_to_forget(session))

    def clear(self) -> None:
        super().clear()
        self._allocations.clear()

    def free_idle(self) -> bool:
        return False  # the pool is one block of memory, which is never given back

    def _pages_to_forget(self, session: str) -> set[Node]:
        """Also stop the running sequences from caching those pages again."""
        for allocation in self._allocations:
            if allocation.cache_key.session == session:
                allocation.forget()
                for node in self._indexed_pages(allocation):  # it would have marked them when it was released
                    node.sessions.add(page_session(allocation.cache_key, node.depth, self._page_size))
        dropped = super()._pages_to_forget(session)
        for allocation in self._allocations:
            if allocation.cache_key.session == NO_SESSION and not dropped.isdisjoint(self._indexed_pages(allocation)):
                allocation.forget()
        return dropped

    def _indexed_pages(self, allocation: Allocation) -> list[DevicePage]:
        return [node for node in map(self.device.contents.get, allocation.pages) if isinstance(node, DevicePage)]

    def _has_room(self, tokens: Sequence[int], reusable: int, cache_key: CacheKey) -> bool:
        return self.device.has_room(len(tokens), self._match(tokens[:reusable], cache_key).pages, cache_key)

    def _acquire(self, tokens: Sequence[int], reusable: int, cache_key: CacheKey) -> Allocation | None:
        """Reuse the KV of no more than the first `reusable` tokens."""
        device = self.device
        reused, pages, partial, indexed = self._match(tokens[:reusable], cache_key)
        if not device.has_room(len(tokens), pages, cache_key):
            return None
        for page in pages:
            device.hold(page)
        if cache_key.purpose != "spare":
            device.drop_unsent(cache_key.session)
        if cache_key.purpose == "turn":
            self._count_hits(indexed, reused)
        if partial:
            pages.append(self._copy_on_write(partial.node, partial.length, cache_key))
        allocation = Allocation(cache_key, pages, reused)
        self._allocations.add(allocation)
        self.grow(allocation, len(tokens))
        self._offload()
        return allocation

    def _match(self, tokens: Sequence[int], cache_key: CacheKey) -> _Reuse:
        all_matches = match_prefix([self.device.index], tokens, cache_key, self._page_size)
        matches = list(itertools.takewhile(lambda match: match.node.is_ready, all_matches))
        length, indexed = sum(match.length for match in matches), [match.node for match in matches]
        pages = [match.node.page for match in matches if match.length == self._page_size]
        unsent_length, unsent_pages = self._match_unsent(tokens, cache_key, len(pages))
        if unsent_length > length:
            return _Reuse(unsent_length, pages + unsent_pages, None, indexed)
        return _Reuse(length, pages, matches[-1] if length % self._page_size else None, indexed)

    def _match_unsent(self, tokens: Sequence[int], cache_key: CacheKey, depth: int) -> tuple[int, list[int]]:
        """How many leading `tokens` the session's unsent KV covers, and its pages for them after the first `depth`."""
        unsent = self.device.unsent.get(cache_key.session)
        if unsent is None or cache_key.purpose == "spare" or unsent.cache_key.namespace != cache_key.namespace:
            return 0, []
        if unsent.depth > depth:  # the prompt does not reach them through the pages that are on the device
            return 0, []
        length = common_prefix(unsent.tokens, tokens)
        return length, unsent.pages[depth - unsent.depth : self.device.pages_for(length) - unsent.depth]

    def _count_hits(self, nodes: list[DevicePage], reused: int) -> None:
        restored = [node for node in nodes if node.origin != "device"]
        self._hits["device"] += self.device.pages_for(reused) - len(restored)
        for node in restored:
            self._hits[node.origin] += 1
            node.origin = "device"

    def _copy_on_write(self, node: DevicePage, length: int, cache_key: CacheKey) -> int:
        """Hold a page that the sequence may write, and that begins with the first `length` tokens of `node`."""
        session = cache_key.session
        is_private = session != NO_SESSION and node.sessions == {session}
        is_idle = node.page not in self.device.allocator.ref_counts
        if is_private and is_idle and length == len(node.tokens) and cache_key.purpose != "unsent":
            # The usual follow-up only appends to its session's own last page, so it needs no copy.
            self.device.hold(node.page)
            self.device.invalidate(node.page)
            return node.page
        page = self.device.take()
        if page != node.page:  # a full pool may evict the very page that is wanted
            self.memory.copy(node.page, page)
        return page

    def _publish(self, allocation: Allocation, computed: Sequence[int]) -> None:
        """Put the pages of `computed` in the prefix index, and write them through to disk."""
        device, size, cache_key = self.device, self._page_size, allocation.cache_key
        digest, published = root_digest(cache_key), list[DevicePage]()
        for depth in range(device.pages_for(len(computed))):
            page, tokens = allocation.pages[depth], list(computed[depth * size : (depth + 1) * size])
            parent = salted_parent(cache_key, digest, depth, size)
            held = device.contents.get(page)
            if isinstance(held, DevicePage) and held.parent == parent and held.tokens == tokens:
                digest = held.digest  # as for most of a long prompt, whose hashing would delay the reply's end
            else:
                digest = page_digest(parent, tokens)
            session = page_session(cache_key, depth, size)
            node = device.index.by_digest.get(digest)
            if node:
                # If another sequence has published the same KV in another page, keep that one and release ours.
                device.hold(node.page)
                device.release(page)
                allocation.pages[depth] = node.page
                node.last_used = time.time()
                node.sessions.add(session)
            elif page in device.contents:  # `computed` ends inside a shared page, which is indexed with more tokens
                break
            else:
                node = DevicePage(parent, tokens, digest, depth, {session}, page=page)
                self._index(node)
            published.append(node)
        if self.tiers.disk_pages:
            published += self._publish_starts(published, cache_key)
        self.tiers.write_through([node for node in published if node.is_ready], cache_key.session)

    def _index(self, node: DevicePage) -> None:
        self.device.add(node)
        if superseded := self.device.index.superseded_by(node):
            self.device.free(superseded.page)

    def _publish_starts(self, pages: list[DevicePage], cache_key: CacheKey) -> list[DevicePage]:
        """Make a partial page that ends at each exact boundary. A file is found only by all of its tokens."""
        device, starts = self.device, []
        for length in cache_key.exact_boundaries:
            depth, count = divmod(length, self._page_size)
            if not (count and depth < len(pages) and count < len(pages[depth].tokens) and pages[depth].is_ready):
                continue
            whole, session = pages[depth], page_session(cache_key, depth, self._page_size)
            digest = page_digest(whole.parent, tokens := whole.tokens[:count])
            if digest not in device.index.by_digest and device.has_room(count, [], cache_key):
                self.memory.copy(whole.page, page := device.take())
                device.add(DevicePage(whole.parent, tokens, digest, depth, set(), page=page))
                device.release(page)
            if node := device.index.by_digest.get(digest):
                node.sessions.add(session)
                node.last_used = time.time()
                starts.append(node)
        return [node for node in starts if node.is_valid]  # a full pool may have evicted one for the next
