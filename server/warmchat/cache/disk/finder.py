"""Finds the pages that other replicas have written to the cache folder.

A page's file is named after its digest, which follows from the prompt. So nothing is listed or read, a miss costs one
`stat`, and an identity can find only its own pages and the shared ones.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue

from warmchat.cache.disk.files import DiskPage, PageFiles
from warmchat.cache.interface import CacheKey
from warmchat.cache.prefix import Node, page_digest, page_session, salted_parent, whole_pages

THREADS = 4
MIN_UNKNOWN_PAGES = 2  # fewer are not worth a wait, so the usual follow-up never touches the disk
MAX_WAIT_SECONDS = 0.25  # for the search to find its next page


class Finder:
    """Any thread may call its methods."""

    def __init__(self, files: PageFiles, page_size: int, is_known: Callable[[bytes], bool]) -> None:
        """`is_known` says whether the cache already has the page with this digest, in any tier."""
        self._files, self._page_size, self._is_known = files, page_size, is_known
        self.found: SimpleQueue[list[DiskPage]] = SimpleQueue()  # each search's pages, put before its future is done
        self.on_found: Callable[[Node], None] = lambda page: None  # called for each whole page, by a searching thread
        self._searchers = ThreadPoolExecutor(THREADS, "kv-find")
        self._watchers = ThreadPoolExecutor(THREADS, "kv-watch")  # a `stat` cannot time out by itself
        self._timed_out: Future[None] | None = None

    @property
    def _is_stuck(self) -> bool:
        """After a search times out, none starts until it ends, so that a slow disk cannot slow replies."""
        return self._timed_out is not None and not self._timed_out.done()

    def find(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        """Start a search for the pages of `tokens` that the cache lacks. Return None if it is not worth a wait."""
        pages = whole_pages(tokens, cache_key, self._page_size)
        unknown = (page for page in pages if not self._is_known(page.digest))
        first = list(itertools.islice(unknown, MIN_UNKNOWN_PAGES))
        if len(first) < MIN_UNKNOWN_PAGES or self._is_stuck:
            return None
        search = self._search(tokens, cache_key, itertools.chain(first, unknown))
        try:
            return self._watchers.submit(self._run_with_timeout, search)
        except RuntimeError:  # the finder has been closed
            return None

    def close(self) -> None:
        self._watchers.shutdown(wait=False)
        self._searchers.shutdown(wait=False)

    def _page_tokens(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        return tokens[depth * self._page_size : (depth + 1) * self._page_size]

    def _run_with_timeout(self, search: Iterator[DiskPage]) -> None:
        """Run the search on another thread, wait for as long as it makes progress, and report what it has found."""
        if self._is_stuck:
            return
        pages: list[DiskPage] = []
        searching = self._searchers.submit(_collect, search, pages)
        seen = 0
        while wait([searching], MAX_WAIT_SECONDS).not_done:
            if len(pages) == seen:
                self._timed_out = searching
                break
            seen = len(pages)
        if pages:
            self.found.put(list(pages))

    def _search(self, tokens: Sequence[int], cache_key: CacheKey, unknown: Iterator[Node]) -> Iterator[DiskPage]:
        last = None
        for wanted in unknown:
            page = self._stat_page(wanted.tokens, cache_key, wanted.depth, wanted.parent)
            if page is None:
                break
            self.on_found(page)
            last = page
            yield page
        if last is None:
            return
        # The sequence that wrote these most likely ended inside the next page. Try each length, longest first.
        depth = last.depth + 1
        parent = salted_parent(cache_key, last.digest, depth, self._page_size)
        rest = self._page_tokens(tokens, depth)[: self._page_size - 1]
        for length in range(len(rest), self._page_size // 4, -1):
            if page := self._stat_page(rest[:length], cache_key, depth, parent):
                yield page
                return

    def _stat_page(self, tokens: Sequence[int], cache_key: CacheKey, depth: int, parent: bytes) -> DiskPage | None:
        session = page_session(cache_key, depth, self._page_size)
        page = DiskPage(parent, list(tokens), page_digest(parent, tokens), depth, {session})
        page.stamp = self._files.stamp_of(page, session)
        return page if page.stamp else None


def _collect(search: Iterator[DiskPage], pages: list[DiskPage]) -> None:
    """Append one page at a time, so that another thread can watch the progress."""
    for page in search:
        pages.append(page)
