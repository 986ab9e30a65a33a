"""Keeps recurrent states, which cannot be cut back as KV can. Each takes one slot of a pool.

A saved state is the state at the end of a whole KV page. It has that page's digest and sessions, so it is shared,
salted and deleted as the page is, and it goes through the same tiers. One at an exact boundary, such as an image's end,
has the digest of the partial page that ends there.

A tip is the state at the very token where a session's last sequence or prefetch stopped. It saves the next one from
computing up to a page again. It stays on the device, and only that session can find it.
"""

import hashlib
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import SimpleQueue

from warmchat.cache.device import DevicePage
from warmchat.cache.disk.files import DiskPage, PageFiles
from warmchat.cache.forgetting import has_no_session
from warmchat.cache.pool import TieredPool
from warmchat.cache.prefix import DIGEST_BYTES, Node, page_digest
from warmchat.cache.types import NO_SESSION, CacheKey, PageMemory, TierUse

OFFLOAD_AHEAD = 2


class SavedStates(TieredPool):
    def __init__(self, slots: int, memory: PageMemory) -> None:
        super().__init__(slots, memory)
        self._files: PageFiles | None = None
        self._found: SimpleQueue[DiskPage] = SimpleQueue()
        self._tip_parents: dict[str, set[bytes]] = {}  # by session, for tips that hold unsent text

    def add_tiers(self, host_slots: int, files: PageFiles | None, disk_slots: int) -> None:
        self._open_tiers(host_slots, files, disk_slots, OFFLOAD_AHEAD)
        self._files = files if disk_slots else None

    def usage_in_bytes(self) -> tuple[TierUse, ...]:
        size = self.memory.page_bytes
        return tuple(use._replace(pages=use.pages * size, capacity=use.capacity * size) for use in self.usage())

    # Slots.

    @property
    def held(self) -> int:
        return len(self.device.allocator.ref_counts)

    def take(self) -> int | None:
        """Hold an empty slot, if there is one or one can be evicted.

        Unlike a page, a slot of an attached session may go to a prefetch, or one long chat would keep the pool full.
        """
        if not self.device.allocator.can_take(1, []):
            return None
        slot = self.device.take()
        self._offload()
        return slot

    def release(self, slot: int) -> None:
        self.device.release(slot)

    # Saved states.

    def find(self, page: Node) -> DevicePage | None:
        """The saved state at the end of this page, if it is on the device."""
        node = self.device.index.by_digest.get(page.digest)
        return node if node and node.is_ready else None

    def has(self, page: Node) -> bool:
        """Whether any tier has the saved state at the end of this page."""
        return page.digest in self.device.index.by_digest or self.tiers.has(page.digest)

    def copy_out(self, node: DevicePage, cache_key: CacheKey) -> int | None:
        """Hold a slot that has a copy of this saved state."""
        self.device.hold(node.page)
        slot = self.take()
        self.device.release(node.page)
        if slot is not None:
            self.memory.copy(node.page, slot)
            if cache_key.purpose == "turn":
                self._hits[node.origin] += 1
                node.origin = "device"
        return slot

    def publish(self, slot: int, page: Node, session: str) -> None:
        """Make a held slot the saved state at the end of `page`, and release it."""
        if page.digest not in self.device.index.by_digest:
            self.device.add(DevicePage(page.parent, page.tokens, page.digest, page.depth, page=slot))
        self.device.release(slot)
        self.touch(page, session)

    def touch(self, page: Node, session: str) -> None:
        """Mark the saved state at the end of `page` as used by that page's sessions, and write it through to disk."""
        if node := self.find(page):
            node.sessions |= page.sessions
            node.last_used = time.time()
            self.device.hold(node.page)
            self.device.release(node.page)
            self.tiers.write_through([node], session)

    def look_on_disk(self, page: Node) -> None:
        """Look for the saved state of a page that another replica wrote. Any thread may call it."""
        if self._files and (found := self._files.find(page)):
            self._found.put(found)

    def restore_last(self, pages: Sequence[Node]) -> list[Future[bool]]:
        """Start to load the last saved state among these pages, unless it is on the device."""
        self._adopt_found()
        last = next((page for page in reversed(pages) if self.has(page)), None)
        if last is None:
            return []
        if node := self.device.index.by_digest.get(last.digest):
            return [node.loading] if node.loading else []
        # A sequence runs on a copy, so the saved state is of no use without a second slot.
        if not self.device.allocator.can_take(2, []):
            return []
        offloaded = self.tiers.find(last)
        assert offloaded
        return self._restorer.load([offloaded])

    def forget(self, session: str, pages: Collection[Node]) -> Future[None]:
        """Drop the session's states, and those within `pages`, which are the KV pages that go with it."""
        self._adopt_found()
        self._tip_parents.pop(session, None)
        dropped = self._pages_to_forget(session)
        by_parent = defaultdict(list)
        for page in pages:
            by_parent[page.parent].append(page.tokens)
        sessionless: list[Node] = [*filter(has_no_session, [*self.device.index.nodes(), *self.tiers.index.nodes()])]
        for node in sessionless:
            if any(tokens[: len(node.tokens)] == node.tokens for tokens in by_parent.get(node.parent, ())):
                dropped.add(node)
        # A tip names no page. It saves less than a page's work, so all those without a session go if any might have to.
        if any(NO_SESSION in page.sessions for page in pages):
            dropped.update(node for node in sessionless if isinstance(node, DevicePage) and not node.may_offload)
        return self._drop(session, dropped)

    def _adopt_found(self) -> None:
        while not self._found.empty():
            self.tiers.adopt([self._found.get()])

    # Tips.

    def tips(self, cache_key: CacheKey) -> list[DevicePage]:
        """The session's tips. Their `tokens` are the whole prefix."""
        keys = [replace(cache_key, purpose="turn"), replace(cache_key, purpose="unsent")]
        if cache_key.purpose == "spare":
            keys = [cache_key]
        return [tip for key in keys for tip in self.device.index.children(_tip_parent(key))]

    def add_tip(self, slot: int, tokens: Sequence[int], cache_key: CacheKey) -> None:
        """Make a held slot the state after `tokens`, and release it."""
        parent, session = _tip_parent(cache_key), cache_key.session
        digest = page_digest(parent, tokens)
        if digest not in self.device.index.by_digest:
            self.device.add(DevicePage(parent, list(tokens), digest, 0, {session}, page=slot, may_offload=False))
            if cache_key.purpose == "unsent" and session != NO_SESSION:
                self._tip_parents.setdefault(session, set()).add(parent)
        self.device.release(slot)

    def take_tip(self, tip: DevicePage) -> int:
        """Hold its slot. It is no longer a tip."""
        self.device.hold(tip.page)
        self.device.invalidate(tip.page)
        return tip.page

    def set_attached(self, session: str, attached: bool) -> None:
        if not attached:
            for parent in self._tip_parents.pop(session, ()):
                for tip in self.device.index.children(parent):
                    self.device.free(tip.page)
        super().set_attached(session, attached)


def _tip_parent(cache_key: CacheKey) -> bytes:
    purpose = "turn" if cache_key.purpose == "background" else cache_key.purpose
    owner = cache_key.salt, cache_key.session, cache_key.namespace, purpose
    return hashlib.blake2b(repr(owner).encode(), digest_size=DIGEST_BYTES, person=b"tip").digest()
