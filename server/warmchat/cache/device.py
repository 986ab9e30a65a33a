"""The device tier: which KV each page of the runner's pool holds."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from warmchat.cache.allocator import Allocator
from warmchat.cache.prefix import Node, PrefixIndex
from warmchat.cache.types import CacheKey, Tier


@dataclass(slots=True, eq=False)
class DevicePage(Node):
    """A page of KV that is in the pool and in its prefix index."""

    page: int = -1  # its number in the pool
    origin: Tier = "device"  # the tier that it was restored from, until that has been counted as a hit
    is_valid: bool = True  # cleared before other KV is written to the page, so that a copying thread can tell
    may_offload: bool = True
    loading: Future[bool] | None = None  # its load from a lower tier
    to_host: Future[Any] | None = None  # its latest copy to each lower tier
    to_disk: Future[Any] | None = None

    @property
    def is_ready(self) -> bool:
        return self.loading is None or (self.loading.done() and self.loading.result())


@dataclass(frozen=True, slots=True)
class UnsentPages:
    """The KV of text that a session has typed but not sent. It is in no index, so nothing else can find or copy it."""

    cache_key: CacheKey
    tokens: list[int]  # from the start of the prompt
    depth: int  # how many pages of the prompt come before `pages`
    pages: list[int]


class DeviceTier:
    """Keeps the allocator, the prefix index and the unsent pages consistent with each other."""

    def __init__(
        self, pages: int, page_size: int, attached: set[str], before_evict: Callable[[DevicePage], None]
    ) -> None:
        """`attached` is the cache's live set of attached sessions."""
        self.page_count, self.page_size = pages, page_size
        self._attached, self._before_evict = attached, before_evict
        self.allocator = Allocator(pages, self._is_protected)
        self.index: PrefixIndex[DevicePage] = PrefixIndex()
        self.unsent: dict[str, UnsentPages] = {}  # by session
        # By page number. A page that a running sequence is writing has no entry until it is released.
        self.contents: dict[int, DevicePage | UnsentPages] = {}

    def clear(self) -> None:
        for content in self.contents.values():
            if isinstance(content, DevicePage):
                content.is_valid = False
        self.allocator = Allocator(self.page_count, self._is_protected)
        self.index = PrefixIndex()
        self.unsent, self.contents = {}, {}

    def pages_for(self, length: int) -> int:
        return (length + self.page_size - 1) // self.page_size

    def has_room(self, length: int, reusing: list[int], cache_key: CacheKey) -> bool:
        """Whether a sequence of `length` tokens fits, given the cached pages that it reuses."""
        missing = self.pages_for(length) - len(reusing)
        return self.allocator.can_take(missing, reusing, evict_protected=cache_key.purpose != "background")

    def take(self) -> int:
        """Hold an empty page, evicting one if none is free."""
        page = self.allocator.take()
        content = self.contents.get(page)
        if isinstance(content, DevicePage):
            self._before_evict(content)
        self.invalidate(page)
        return page

    def hold(self, page: int) -> None:
        self.allocator.hold(page)

    def release(self, page: int) -> None:
        self.allocator.release(page, keep=page in self.contents)

    def add(self, node: DevicePage) -> None:
        self.index.add(node)
        self.contents[node.page] = node

    def invalidate(self, page: int) -> None:
        """Forget what a page contains. The caller must hold it."""
        content = self.contents.get(page)
        if isinstance(content, UnsentPages):
            self.drop_unsent(content.cache_key.session)
        elif content:
            content.is_valid = False
            self.index.remove(content)
            del self.contents[page]

    def free(self, page: int) -> None:
        """Forget what a page contains. It is free at once, or when its last holder releases it."""
        self.hold(page)
        self.invalidate(page)
        self.release(page)

    def keep_unsent(self, cache_key: CacheKey, tokens: Sequence[int], pages: list[int]) -> None:
        """Record the KV of `tokens`. Only the pages after the last shared one become the session's unsent pages."""
        filled = pages[: self.pages_for(len(tokens))]
        depth = 0
        for index, page in enumerate(filled):
            if page in self.contents or self.allocator.ref_counts[page] > 1:
                depth = index + 1
        unsent = UnsentPages(cache_key, list(tokens), depth, filled[depth:])
        self.unsent[cache_key.session] = unsent
        for page in unsent.pages:
            self.contents[page] = unsent

    def drop_unsent(self, session: str) -> None:
        if unsent := self.unsent.pop(session, None):
            for page in unsent.pages:
                self.hold(page)
                del self.contents[page]
                self.release(page)

    def _is_protected(self, page: int) -> bool:
        content = self.contents[page]
        return isinstance(content, UnsentPages) or not self._attached.isdisjoint(content.sessions)
