"""The paged cache: sequences share whole pages by prefix, and get their own copy of a page that they will write."""

from collections.abc import Callable, Sequence

from warmchat.cache.allocator import Allocator
from warmchat.cache.interface import Lease
from warmchat.cache.prefix import Entry, PrefixIndex


class PagedCache:
    def __init__(self, pages: int, page_size: int, copy_page: Callable[[int, int], None]) -> None:
        self.capacity = pages * page_size
        self._page_size = page_size
        self._copy_page = copy_page
        self.clear()

    def clear(self) -> None:
        self._allocator = Allocator(self.capacity // self._page_size)
        self._index = PrefixIndex()

    @property
    def leased(self) -> int:
        return len(self._allocator.holders) * self._page_size

    def acquire(self, tokens: Sequence[int], salt: bytes, session: str) -> Lease | None:
        whole, partial, shared = self._match(tokens[:-1], salt)
        idle = sum(page not in self._allocator.holders for page in whole)
        if self._pages_for(len(tokens)) - len(whole) > self._allocator.available - idle:
            return None
        for page in whole:
            self._allocator.hold(page)
        lease = Lease(salt, session, whole, len(whole) * self._page_size + shared)
        if partial:
            lease.pages.append(self._writable(partial, shared, session))
        self.grow(lease, len(tokens))
        return lease

    def grow(self, lease: Lease, length: int) -> bool:
        missing = self._pages_for(length) - len(lease.pages)
        if missing > self._allocator.available:
            return False
        for _ in range(missing):
            lease.pages.append(self._take())
        return True

    def release(self, lease: Lease, computed: Sequence[int]) -> None:
        parent = lease.salt
        for index in range(self._pages_for(len(computed))):
            tokens = computed[index * self._page_size : (index + 1) * self._page_size]
            entry, shared = self._index.find(parent, tokens)
            if entry and shared == len(tokens) == len(entry.tokens):
                # Keep the page that is already known, in place of ours if they differ.
                self._allocator.hold(entry.page)
                self._drop(lease.pages[index])
                lease.pages[index] = entry.page
            else:
                entry = self._index.add(lease.pages[index], parent, tokens)
            entry.sessions.add(lease.session)
            parent = entry.digest
        # Last page first: a page is then always evicted before the pages that lead to it.
        while lease.pages:
            self._drop(lease.pages.pop())

    def forget(self, session: str) -> None:
        for entry in [entry for entry in self._index.by_page.values() if session in entry.sessions]:
            entry.sessions.remove(session)
            if not entry.sessions:
                self._allocator.hold(entry.page)
                self._index.remove(entry.page)
                self._drop(entry.page)

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _match(self, tokens: Sequence[int], salt: bytes) -> tuple[list[int], Entry | None, int]:
        """The whole pages that begin `tokens`, then a page that holds some more of them, and how many."""
        whole: list[int] = []
        parent = salt
        for start in range(0, len(tokens), self._page_size):
            entry, shared = self._index.find(parent, tokens[start : start + self._page_size])
            if entry is None or shared < self._page_size:
                return whole, entry, shared
            whole.append(entry.page)
            parent = entry.digest
        return whole, None, 0

    def _writable(self, entry: Entry, shared: int, session: str) -> int:
        """A page of the sequence's own that begins with the first `shared` tokens of `entry`."""
        if shared == len(entry.tokens) and entry.sessions == {session} and entry.page not in self._allocator.holders:
            # The usual follow-up: it only appends to its own last page.
            self._allocator.hold(entry.page)
            self._index.remove(entry.page)
            return entry.page
        page = self._take()
        if page != entry.page:  # a full pool may evict the very page that is wanted
            self._copy_page(entry.page, page)
        return page

    def _take(self) -> int:
        page = self._allocator.take()
        self._index.remove(page)
        return page

    def _drop(self, page: int) -> None:
        self._allocator.drop(page, keep=page in self._index.by_page)
