"""Finds the pages that other replicas have written to the cache folder.

The name of a page's file follows from the prompt. So nothing is listed or read, a miss costs one `stat`, and an
identity can find only its own pages and the shared ones.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue

from warmchat.cache.disk.files import DiskPage, PageFiles
from warmchat.cache.prefix import Node, partial_pages, whole_pages
from warmchat.cache.types import CacheKey

THREADS = 4
MIN_UNKNOWN_PAGES = 2  # fewer are not worth a wait, so the usual follow-up never touches the disk
MAX_WAIT_SECONDS = 0.25  # for the search to find its next page


class Finder:
    """Any thread may call its methods."""

    def __init__(self, files: PageFiles, page_size: int, is_known: Callable[[bytes], bool]) -> None:
        """`is_known` says whether the cache already has the page with this digest, in any tier."""
        self._files, self._page_size, self._is_known = files, page_size, is_known
        self.found: SimpleQueue[list[DiskPage]] = SimpleQueue()  # each search's files, put before its future is done
        self.on_found: Callable[[Node], None] = lambda page: None  # called for each whole page, by a searching thread
        self._searchers = ThreadPoolExecutor(THREADS, "kv-find")
        self._watchers = ThreadPoolExecutor(THREADS, "kv-watch")  # a `stat` cannot time out by itself
        self._timed_out: Future[None] | None = None
        self._under_way: set[Future[None]] = set()

    @property
    def _is_stuck(self) -> bool:
        """After a search times out, none starts until it ends, so that a slow disk cannot slow replies."""
        return self._timed_out is not None and not self._timed_out.done()

    @property
    def under_way(self) -> list[Future[None]]:
        """The searches that have not ended, each of which holds its prompt."""
        return list(self._under_way)

    def find(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        """Start a search for the pages of `tokens` that the cache lacks. Return None if it is not worth a wait."""
        pages = whole_pages(tokens, cache_key, self._page_size)
        unknown = (page for page in pages if not self._is_known(page.digest))
        first = list(itertools.islice(unknown, MIN_UNKNOWN_PAGES))
        if len(first) < MIN_UNKNOWN_PAGES or self._is_stuck:
            return None
        search = self._search(tokens, cache_key, itertools.chain(first, unknown))
        try:
            watching = self._watchers.submit(self._run_with_timeout, search)
        except RuntimeError:  # the finder has been closed
            return None
        self._under_way.add(watching)
        watching.add_done_callback(self._under_way.discard)
        return watching

    def close(self) -> None:
        self._watchers.shutdown(wait=False)
        self._searchers.shutdown(wait=False)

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
            page = self._files.find(wanted)
            if page is None:
                break
            self.on_found(wanted)
            last = wanted
            yield page
        if last is None:
            return
        # The sequence that wrote these most likely ended inside the next page. Try each length.
        for wanted in partial_pages(tokens, cache_key, self._page_size, last):
            if page := self._files.find(wanted):
                yield page
                return


def _collect(search: Iterator[DiskPage], pages: list[DiskPage]) -> None:
    """Append one page at a time, so that another thread can watch the progress."""
    for page in search:
        pages.append(page)
