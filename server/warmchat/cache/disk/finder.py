"""Finds the pages that other replicas have written to the cache folder.

A page's file is named after its digest, which follows from the prompt. So nothing is listed or read, a miss costs one
`stat`, and an identity can only come upon its own pages.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue

from warmchat.cache.disk.files import Filed, PageFiles
from warmchat.cache.interface import NO_SESSION, CacheKey
from warmchat.cache.prefix import chain, parent_for, root_digest

THREADS = 4
LEAST_PAGES = 2  # fewer are not worth a wait, so the usual follow-up never touches the disk
PATIENCE_SECONDS = 0.25  # for the disk's next answer

Link = tuple[int, bytes, bytes]  # a whole page's depth, parent and digest


class Finder:
    """Any thread may call its methods."""

    def __init__(self, files: PageFiles, page_size: int, is_known: Callable[[bytes], bool]) -> None:
        self._files, self._size, self._is_known = files, page_size, is_known
        self.found: SimpleQueue[list[Filed]] = SimpleQueue()  # chains, each put here before its search is done
        self._searchers = ThreadPoolExecutor(THREADS, "kv-find")
        self._watchers = ThreadPoolExecutor(THREADS, "kv-watch")  # a `stat` cannot time out by itself
        self._overdue: Future[None] | None = None

    @property
    def _is_stuck(self) -> bool:
        """After a wait runs out there is none until that search is done, so a slow disk cannot slow replies."""
        return self._overdue is not None and not self._overdue.done()

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        unknown = (link for link in self._links(tokens, cache_key) if not self._is_known(link[2]))
        first = list(itertools.islice(unknown, LEAST_PAGES))
        if len(first) < LEAST_PAGES or self._is_stuck:
            return None
        try:
            return self._watchers.submit(self._watch, self._search(tokens, cache_key, itertools.chain(first, unknown)))
        except RuntimeError:  # it has been closed
            return None

    def close(self) -> None:
        self._watchers.shutdown(wait=False)
        self._searchers.shutdown(wait=False)

    def _links(self, tokens: Sequence[int], cache_key: CacheKey) -> Iterator[Link]:
        digest = root_digest(cache_key)
        for depth in range(len(tokens) // self._size):
            parent = parent_for(cache_key, digest, depth, self._size)
            digest = chain(parent, tokens[depth * self._size : (depth + 1) * self._size])
            yield depth, parent, digest

    def _watch(self, search: Iterator[Filed]) -> None:
        if self._is_stuck:
            return
        pages: list[Filed] = []
        searching, seen = self._searchers.submit(lambda: _collect(search, pages)), 0
        while wait([searching], PATIENCE_SECONDS).not_done:
            if len(pages) == seen:
                self._overdue = searching
                break
            seen = len(pages)
        if pages:
            self.found.put(pages[:])

    def _search(self, tokens: Sequence[int], cache_key: CacheKey, unknown: Iterator[Link]) -> Iterator[Filed]:
        last = None
        for depth, parent, _ in unknown:
            if not (
                page := self._find(tokens[depth * self._size : (depth + 1) * self._size], cache_key, depth, parent)
            ):
                break
            yield (last := page)
        if last:  # the turn that wrote these most likely ended inside the next page
            depth = last.depth + 1
            parent = parent_for(cache_key, last.digest, depth, self._size)
            rest = tokens[depth * self._size : (depth + 1) * self._size - 1]
            ends = (
                self._find(rest[:count], cache_key, depth, parent) for count in range(len(rest), self._size // 4, -1)
            )
            yield from itertools.islice(filter(None, ends), 1)

    def _find(self, tokens: Sequence[int], cache_key: CacheKey, depth: int, parent: bytes) -> Filed | None:
        session = NO_SESSION if depth < cache_key.shared_length // self._size else cache_key.session
        page = Filed(parent, list(tokens), chain(parent, tokens), depth, {session})
        page.stamp = self._files.stamp_of(page, session)
        return page if page.stamp else None


def _collect(search: Iterator[Filed], pages: list[Filed]) -> None:
    for page in search:
        pages.append(page)
