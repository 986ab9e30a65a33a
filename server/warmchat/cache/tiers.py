"""The lower tiers: copies of pages in host memory and on disk.

A page is written to disk as soon as it is idle, so that it survives a kill, and to host memory when it nears eviction.
Each tier has a thread of its own. With a host tier, eviction never waits for the disk: a file that is still to be
written is then made from the host's copy, or not at all.

A copy is recorded from the moment that it is requested. If the copy then fails, so does its load, and the KV is
recomputed. The same happens if another replica has removed a file. A page in use whose file has gone is written again.

A file tells nothing of its text. So one that was found on disk is anonymous: it counts against the budget, expires and
is deleted with its session, but it enters the prefix index only when a prompt gives its name.
"""

import logging
import time
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from warmchat.cache.copier import Copier
from warmchat.cache.device import DevicePage
from warmchat.cache.disk.files import DiskPage, PageFiles
from warmchat.cache.forgetting import disown
from warmchat.cache.lru import LruOrder
from warmchat.cache.prefix import Node, PrefixIndex, is_worth_loading
from warmchat.cache.types import NO_SESSION, Bytes, PageMemory

log = logging.getLogger(__name__)

LOADER_THREADS = 2
# Each write waits this long, so that an immediate follow-up has the cores, and replaces a page before it is written.
DISK_DELAY_SECONDS = 0.5
POSTPONED_DISK_DELAY_SECONDS = 10.0  # the limit, so that a server that is never idle still writes its pages
FLUSH_SECONDS = 3.0  # how long closing waits for pending writes
RENEW_SECONDS = 60  # a page in use has its file checked and stamped at most this often


@dataclass(slots=True, eq=False)
class OffloadedPage(DiskPage):
    """A page of KV in host memory, on disk, or both."""

    host_copy: Future[Bytes | None] | None = None
    write_from: DevicePage | None = None  # set until its file has been written
    last_renewed: float = 0.0  # when a write or a stamp of its file was last requested


def _finished(host_copy: Future[Bytes | None] | None) -> Bytes | None:
    return host_copy.result() if host_copy and host_copy.done() else None


class Tiers:
    def __init__(
        self,
        memory: PageMemory,
        attached: set[str],
        host_pages: int = 0,
        files: PageFiles | None = None,
        disk_pages: int = 0,
    ) -> None:
        """`attached` is the cache's live set of attached sessions. Pages that are in `files` already are adopted."""
        self._memory, self._attached, self._files = memory, attached, files
        self.host_pages = host_pages
        self.disk_pages = disk_pages if files else 0
        self.index: PrefixIndex[OffloadedPage] = PrefixIndex()
        self.anonymous: dict[str, OffloadedPage] = {}  # by file name
        self._indexed_names: set[str] = set()  # the file names of the pages in `index`
        self.host = LruOrder(self._is_protected)
        self.disk = LruOrder(self._is_protected)
        self._to_host = Copier("kv-host")
        self._to_disk = Copier("kv-disk", DISK_DELAY_SECONDS, POSTPONED_DISK_DELAY_SECONDS)
        self._loaders = ThreadPoolExecutor(LOADER_THREADS, "kv-in")
        if files:
            self.adopt(files.scan())

    def adopt(self, pages: Iterable[DiskPage]) -> None:
        """Add existing files to the disk tier and its budget. The first of them is evicted first."""
        for page in pages:
            if page.name not in self.anonymous and page.name not in self._indexed_names:
                offloaded = OffloadedPage(
                    b"", [], b"", page.depth, page.sessions, page.last_used, page.name, page.stamp
                )
                self.anonymous[page.name] = offloaded
                self.disk.touch(offloaded)
        self._evict_over_budget()

    def has(self, digest: bytes) -> bool:
        """Whether it has the page, if only as an anonymous file. Any thread may call it."""
        return digest in self.index.by_digest or bool(self.anonymous and self._name_of(digest) in self.anonymous)

    def find(self, node: Node) -> OffloadedPage | None:
        """This page's entry. If its file was anonymous, it is in the index from now on."""
        offloaded = self.index.by_digest.get(node.digest)
        if not offloaded and self.anonymous and (offloaded := self.anonymous.pop(self._name_of(node.digest), None)):
            offloaded.parent, offloaded.tokens, offloaded.digest = node.parent, node.tokens, node.digest
            self._add_to_index(offloaded)
        return offloaded

    def write_through(self, nodes: Sequence[DevicePage], session: str) -> None:
        """A sequence of `session` has just used these pages. Mark their copies as used, and write missing files."""
        to_write, to_renew, now = [], [], time.time()
        for node in reversed(nodes):  # so that a page is evicted before the pages that lead to it
            # A page too short to be loaded gets no file. It would also be the easiest to open by guessing its tokens.
            gets_file = self.disk_pages and is_worth_loading(node.tokens, self._memory.page_size)
            if not gets_file and node.digest not in self.index.by_digest:
                continue
            offloaded = self._record(node)
            if offloaded in self.host:
                self.host.touch(offloaded)
            if not gets_file:
                continue
            # A pending write from an earlier device page with this KV would fail, as that page is no longer valid.
            has_stale_write = offloaded.write_from is not None and offloaded.write_from is not node
            if offloaded not in self.disk or has_stale_write:
                to_write.append((node, offloaded))
                offloaded.write_from, offloaded.last_renewed = node, now
            elif now - offloaded.last_renewed > RENEW_SECONDS:
                to_renew.append((node, offloaded, tuple(offloaded.sessions)))
                offloaded.last_renewed = now
            self.disk.touch(offloaded)
        self._evict_over_budget()
        for node, offloaded in reversed(to_write):
            node.to_disk = self._to_disk.submit(partial(self._write, node, offloaded, tuple(offloaded.sessions)))
        for node, offloaded, sessions in reversed(to_renew):
            if offloaded in self.disk:
                user = session if session in sessions else NO_SESSION
                self._to_disk.submit(partial(self._renew, node, offloaded, sessions, user))

    def set_writes_postponed(self, postponed: bool) -> None:
        self._to_disk.set_postponed(postponed)

    def offload(self, next_to_evict: Sequence[DevicePage]) -> None:
        """These pages may soon be evicted from the device. Copy them to host memory, and hurry their writes to disk."""
        for node in next_to_evict:
            if not self.host_pages or not node.is_ready:
                continue
            offloaded = self._record(node)
            if offloaded not in self.host:
                offloaded.host_copy = self._to_host.submit(partial(self._export, node))
                # Jobs run in order, so this is done when the copy is. Unlike that future, it keeps no memory alive.
                node.to_host = self._to_host.submit(lambda: None)
                self.host.touch(offloaded)
                self._evict_over_budget()  # at once, so that the copy finds room
        if any(node.to_disk and not node.to_disk.done() for node in next_to_evict):
            self._to_disk.hurry()

    def wait_for_copy(self, node: DevicePage) -> None:
        """The page is about to be evicted. Give a copy that is under way a moment to finish."""
        if node.to_host:
            self._to_host.wait_for(node.to_host)
        elif node.to_disk and not self.host_pages:
            self._to_disk.wait_for(node.to_disk)

    def load(self, offloaded: OffloadedPage, page: int) -> Future[bool]:
        """Start to load it into a page of the pool. The result says whether that worked."""
        return self._loaders.submit(self._load, offloaded, offloaded.host_copy, tuple(offloaded.sessions), page)

    def discard(self, digest: bytes) -> None:
        if offloaded := self.index.by_digest.get(digest):
            self._remove(offloaded)

    def forget(self, session: str, dropped: Collection[Node]) -> list[Future[Any]]:
        """Remove the `dropped` pages and the session's files. The futures end after all copies requested so far."""
        for offloaded in [*filter(dropped.__contains__, self.index.nodes()), *disown(self.anonymous.values(), session)]:
            self._remove(offloaded)
        copies = [self._to_disk.submit(partial(self._remove_session_files, session))]
        self._to_disk.hurry()
        return [*copies, self._to_host.submit(lambda: None)] if self.host_pages else copies

    def expire(self, now: float) -> None:
        for offloaded in [*self.index.nodes(), *self.anonymous.values()]:
            if offloaded.has_expired(now):
                self._remove(offloaded)

    def close(self) -> None:
        self._to_disk.close(FLUSH_SECONDS)  # first, as another replica may be waiting for these pages
        self._to_host.close(FLUSH_SECONDS)
        self._loaders.shutdown(cancel_futures=True)
        if self._files:
            self._files.close()

    def _is_protected(self, offloaded: OffloadedPage) -> bool:
        return not self._attached.isdisjoint(offloaded.sessions)

    def _record(self, node: Node) -> OffloadedPage:
        """Find or add this page's entry, and give it the node's sessions. The caller must put a new one in a tier."""
        offloaded = self.find(node)
        if offloaded is None:
            if superseded := self.index.superseded_by(node):
                self._remove(superseded)
            offloaded = OffloadedPage(
                node.parent, node.tokens, node.digest, node.depth, name=self._name_of(node.digest)
            )
            self._add_to_index(offloaded)
        if self._files and offloaded in self.disk:
            for session in node.sessions - offloaded.sessions:
                self._to_disk.submit(partial(self._files.share, offloaded, tuple(offloaded.sessions), session))
        offloaded.sessions |= node.sessions
        offloaded.last_used = time.time()
        return offloaded

    def _name_of(self, digest: bytes) -> str:
        return self._files.name_of(digest) if self._files else ""

    def _add_to_index(self, offloaded: OffloadedPage) -> None:
        self.index.add(offloaded)
        if offloaded.name:
            self._indexed_names.add(offloaded.name)

    def _evict_over_budget(self) -> None:
        while len(self.host) > self.host_pages:
            self._remove_from_host(self.host.pop())
        while len(self.disk) > self.disk_pages:
            self._remove_from_disk(self.disk.pop())

    def _remove(self, offloaded: OffloadedPage) -> None:
        self._remove_from_host(offloaded)
        self._remove_from_disk(offloaded)

    def _remove_from_host(self, offloaded: OffloadedPage) -> None:
        self.host.discard(offloaded)
        offloaded.host_copy = None
        self._unindex_if_in_no_tier(offloaded)

    def _remove_from_disk(self, offloaded: OffloadedPage) -> None:
        self.disk.discard(offloaded)
        offloaded.write_from = None
        if self._files:
            self._to_disk.submit(partial(self._files.remove, offloaded, tuple(offloaded.sessions)))
        self._unindex_if_in_no_tier(offloaded)

    def _unindex_if_in_no_tier(self, offloaded: OffloadedPage) -> None:
        if offloaded in self.host or offloaded in self.disk:
            return
        self.anonymous.pop(offloaded.name, None)
        if offloaded.digest in self.index.by_digest:
            self.index.remove(offloaded)
            self._indexed_names.discard(offloaded.name)

    # The rest runs on the copiers' and the loaders' threads.

    def _export(self, node: DevicePage) -> Bytes | None:
        if not node.is_valid:
            return None
        data = self._memory.export(node.page, len(node.tokens))
        return data if node.is_valid else None  # the page may have been overwritten during the copy

    def _write(self, node: DevicePage, offloaded: OffloadedPage, sessions: tuple[str, ...]) -> Literal[True] | None:
        assert self._files
        if offloaded.write_from is not node:  # it has been evicted since, or a later write has replaced this one
            return None
        data = self._export(node)
        if data is None and (data := _finished(offloaded.host_copy)) is None:
            return None
        offloaded.write_from = None
        self._files.write(offloaded, sessions[0], data)
        for session in sessions[1:]:
            self._files.share(offloaded, sessions[:1], session)
        self._files.stamp(offloaded, sessions)
        return True

    def _renew(self, node: DevicePage, offloaded: OffloadedPage, sessions: tuple[str, ...], user: str) -> None:
        """Stamp its files. If the file of `user`, the session that has just used it, has gone, write that again.

        The other sessions get no new file, as they may have been deleted through another replica.
        """
        assert self._files
        if not self._files.stamp_of(offloaded, user):
            data = self._export(node)
            if data is None:
                offloaded.last_renewed = 0.0  # try again at its next use
                return
            self._files.write(offloaded, user, data)
        self._files.stamp(offloaded, sessions)

    def _remove_session_files(self, session: str) -> None:
        if self._files:
            self._files.remove_session(session)

    def _load(
        self, offloaded: OffloadedPage, host_copy: Future[Bytes | None] | None, sessions: tuple[str, ...], page: int
    ) -> bool:
        try:
            data, in_place = _finished(host_copy), self._memory.host_bytes(page)
            if data is None and self._files:
                data = self._files.read(offloaded, sessions, in_place)
            if data is not None and data is not in_place:
                self._memory.load(page, data)
        except Exception:
            log.exception("Could not restore a page of the KV cache")
            return False
        return data is not None
