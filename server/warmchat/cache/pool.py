"""A pool of equal pieces of device memory, with its lower tiers. KV pages have one, and saved states another."""

import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import Future

from warmchat.cache.device import DevicePage, DeviceTier
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.forgetting import pages_to_forget
from warmchat.cache.futures import all_done
from warmchat.cache.prefix import Node
from warmchat.cache.restore import Restorer
from warmchat.cache.tiers import Tiers
from warmchat.cache.types import PageMemory, Tier, TierUse

EXPIRY_INTERVAL_SECONDS = 600


class TieredPool:
    """See `Cache` for what its methods promise."""

    def __init__(self, pages: int, memory: PageMemory) -> None:
        self.memory, self._page_size = memory, memory.page_size
        self._attached: set[str] = set()
        self.tiers = Tiers(memory, self._attached)
        self.device = DeviceTier(pages, self._page_size, self._attached, self._before_evict)
        self._restorer = Restorer(self.device, self.tiers)
        self._offload_ahead = 0  # how many of the pages that are next to be evicted are copied out at once
        self._last_expiry = 0.0
        self._hits: Counter[Tier] = Counter()

    @property
    def is_restoring(self) -> bool:
        return self._restorer.is_restoring

    def usage(self) -> tuple[TierUse, ...]:
        allocator, tiers, hits = self.device.allocator, self.tiers, self._hits
        return (
            TierUse("device", len(allocator.ref_counts) + len(allocator.idle), self.device.page_count, hits["device"]),
            TierUse("host", len(tiers.host), tiers.host_pages, hits["host"]),
            TierUse("disk", len(tiers.disk), tiers.disk_pages, hits["disk"]),
        )

    def set_attached(self, session: str, attached: bool) -> None:
        if attached:
            self._attached.add(session)
            return
        self._attached.discard(session)
        self.device.drop_unsent(session)
        for order in (self.device.allocator.idle, self.tiers.host, self.tiers.disk):
            order.recheck_protected()

    def set_writes_postponed(self, postponed: bool) -> None:
        self.tiers.set_writes_postponed(postponed)

    def poll(self) -> None:
        self._restorer.poll()
        now = time.time()
        if now - self._last_expiry > EXPIRY_INTERVAL_SECONDS:
            self._last_expiry = now
            self.tiers.expire(now)
            for node in self.device.index.nodes():
                if node.has_expired(now):
                    self.device.free(node.page)

    def clear(self) -> None:
        self._restorer.abandon()
        self.device.clear()

    def close(self) -> None:
        self._restorer.close()
        self.tiers.close()

    def _open_tiers(self, host_pages: int, files: PageFiles | None, disk_pages: int, offload_ahead: int) -> None:
        self.tiers = Tiers(self.memory, self._attached, host_pages, files, disk_pages)
        self._restorer = Restorer(self.device, self.tiers, files if disk_pages else None)
        half_of_host = (host_pages + 1) // 2
        self._offload_ahead = min(offload_ahead, half_of_host or disk_pages)

    def _pages_to_forget(self, session: str) -> set[Node]:
        """Take the session off every page. The caller must pass the result to `_drop`."""
        self._restorer.adopt_found()
        return pages_to_forget([self.device.index, self.tiers.index], session)

    def _drop(self, session: str, dropped: Collection[Node]) -> Future[None]:
        """Remove these pages and the session's files. The future is done once no other thread is working on them."""
        self.device.drop_unsent(session)
        for node in dropped:
            if isinstance(node, DevicePage):
                self.device.free(node.page)
        return all_done([*self.tiers.forget(session, dropped), *self._restorer.forget_freed()])

    def _offload(self) -> None:
        contents = [self.device.contents[page] for page in self.device.allocator.next_to_evict(self._offload_ahead)]
        self.tiers.offload([each for each in contents if isinstance(each, DevicePage) and each.may_offload])

    def _before_evict(self, node: DevicePage) -> None:
        self.tiers.wait_for_copy(node)
