"""Copies of pages in host memory and on disk.

A page is written to disk as soon as it is idle, so that it survives a kill, and to host memory when it nears eviction.
The books here count a copy from the moment it is asked for. If it then fails, so does its load, and it is computed.
The same holds for a file that another replica has removed, and a page in use whose file has gone is written again.
"""

import logging
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from warmchat.cache.copier import Copier
from warmchat.cache.disk.files import Filed, PageFiles
from warmchat.cache.interface import NO_SESSION, Bytes, PageMemory, Tier
from warmchat.cache.prefix import Node, PrefixIndex
from warmchat.cache.recency import Recency

log = logging.getLogger(__name__)

LOADERS = 2
FLUSH_SECONDS = 3.0
RENEW_SECONDS = 60  # a page in use has its file checked and stamped at most this often


@dataclass(slots=True, eq=False)
class Resident(Node):
    """KV on the device."""

    page: int = -1
    origin: Tier = "device"  # where it was restored from, until a turn has used it
    live: bool = True  # made False before anything else is written to the page
    loading: Future[bool] | None = None
    copying: Future[Any] | None = None  # the last copy that was asked for

    @property
    def ready(self) -> bool:
        return self.loading is None or (self.loading.done() and self.loading.result())


@dataclass(slots=True, eq=False)
class Offloaded(Filed):
    """KV in host memory, on disk, or both."""

    in_host: Future[Bytes | None] | None = None
    source: Resident | None = None  # the page that is yet to be written to disk
    renewed: float = 0.0  # when its file was last due to be written or stamped


class Tiers:
    def __init__(
        self,
        memory: PageMemory,
        attached: set[str],
        host_pages: int = 0,
        files: PageFiles | None = None,
        disk_pages: int = 0,
    ) -> None:
        self._memory, self._files = memory, files
        self.host_pages, self.disk_pages = host_pages, disk_pages if files else 0
        self.index: PrefixIndex[Offloaded] = PrefixIndex()
        self.host: Recency[Offloaded] = Recency(lambda offloaded: not attached.isdisjoint(offloaded.sessions))
        self.disk: Recency[Offloaded] = Recency(self.host.spared)
        self._copier = Copier()
        self._loaders = ThreadPoolExecutor(LOADERS, "kv-in")
        self.adopt(files.scan() if files else ())

    def adopt(self, pages: Iterable[Filed]) -> None:
        """Count these files against the budget, the first of them to be evicted first."""
        for page in pages:
            if page.digest not in self.index.by_digest:
                self.disk.touch(offloaded := self._offloaded(page))
                offloaded.used, offloaded.stamp = page.used, page.stamp
        self._fit()

    def keep(self, chain: Sequence[Resident], session: str) -> None:
        """A sequence of this session has just used these pages."""
        unwritten, due, now = [], [], time.time()
        for resident in reversed(chain):  # so that a page is evicted before those that lead to it
            if not (self.disk_pages or resident.digest in self.index.by_digest):
                continue
            offloaded = self._offloaded(resident)
            if offloaded in self.host:
                self.host.touch(offloaded)
            if self.disk_pages and (offloaded not in self.disk or offloaded.source not in (None, resident)):
                unwritten.append((resident, offloaded))
                offloaded.source, offloaded.renewed = resident, now
            elif self.disk_pages and now - offloaded.renewed > RENEW_SECONDS:
                due.append((resident, offloaded, tuple(offloaded.sessions)))
                offloaded.renewed = now
            if self.disk_pages:
                self.disk.touch(offloaded)
        self._fit()
        for resident, offloaded in reversed(unwritten):
            resident.copying = self._copier.submit(partial(self._write, resident, offloaded, tuple(offloaded.sessions)))
        for resident, offloaded, sessions in reversed(due):
            if offloaded in self.disk:
                user = session if session in sessions else NO_SESSION
                self._copier.submit(partial(self._renew, resident, offloaded, sessions, user))

    def offload(self, next_to_evict: Sequence[Resident]) -> None:
        """These pages may soon be evicted from the device."""
        for resident in next_to_evict:
            if self.host_pages and resident.ready and (offloaded := self._offloaded(resident)) not in self.host:
                offloaded.in_host = self._copier.submit(partial(self._export, resident))
                resident.copying = self._copier.submit(lambda: None)  # which, unlike that result, holds no memory
                self.host.touch(offloaded)
        self._fit()
        if any(resident.copying and not resident.copying.done() for resident in next_to_evict):
            self._copier.hurry()

    def let_go(self, resident: Resident) -> None:
        """The page is about to be evicted. Give a copy that is under way a moment to finish."""
        if resident.copying:
            self._copier.wait_for(resident.copying)

    def load(self, offloaded: Offloaded, page: int) -> Future[bool]:
        return self._loaders.submit(self._load, offloaded, offloaded.in_host, tuple(offloaded.sessions), page)

    def discard(self, digest: bytes) -> None:
        if offloaded := self.index.by_digest.get(digest):
            self._leave_host(offloaded)
            self._leave_disk(offloaded)

    def forget(self, session: str) -> Future[None]:
        """It is done after every copy that was under way."""
        for offloaded in [offloaded for offloaded in self.index.by_digest.values() if session in offloaded.sessions]:
            offloaded.sessions.remove(session)
            if not offloaded.sessions:
                self.discard(offloaded.digest)
        done = self._copier.submit(lambda: self._files.remove_session(session) if self._files else None)
        self._copier.hurry()
        return done

    def expire(self, now: float) -> None:
        for offloaded in [offloaded for offloaded in self.index.by_digest.values() if offloaded.has_expired(now)]:
            self.discard(offloaded.digest)

    def close(self) -> None:
        self._copier.close(FLUSH_SECONDS)  # first, as another replica may be waiting for these pages
        self._loaders.shutdown(cancel_futures=True)

    def _offloaded(self, node: Node) -> Offloaded:
        """The record of this page, made if there is none. The caller puts a new one in a tier."""
        if not (offloaded := self.index.by_digest.get(node.digest)):
            if outgrown := self.index.outgrown_by(node):
                self.discard(outgrown.digest)
            self.index.add(offloaded := Offloaded(node.parent, node.tokens, node.digest, node.depth))
        if self._files and offloaded in self.disk:
            for session in node.sessions - offloaded.sessions:
                self._copier.submit(partial(self._files.share, offloaded, tuple(offloaded.sessions), session))
        offloaded.sessions |= node.sessions
        offloaded.used = time.time()
        return offloaded

    def _fit(self) -> None:
        while len(self.host) > self.host_pages:
            self._leave_host(self.host.pop())
        while len(self.disk) > self.disk_pages:
            self._leave_disk(self.disk.pop())

    def _leave_host(self, offloaded: Offloaded) -> None:
        self.host.discard(offloaded)
        offloaded.in_host = None
        self._unlist_if_nowhere(offloaded)

    def _leave_disk(self, offloaded: Offloaded) -> None:
        self.disk.discard(offloaded)
        offloaded.source = None
        if self._files:
            self._copier.submit(partial(self._files.remove, offloaded, tuple(offloaded.sessions)))
        self._unlist_if_nowhere(offloaded)

    def _unlist_if_nowhere(self, offloaded: Offloaded) -> None:
        if offloaded not in self.host and offloaded not in self.disk and offloaded.digest in self.index.by_digest:
            self.index.remove(offloaded)

    # The rest runs on other threads.

    def _export(self, resident: Resident) -> Bytes | None:
        data = self._memory.export(resident.page, len(resident.tokens)) if resident.live else None
        return data if resident.live else None  # or else it was overwritten as we read it

    def _write(self, resident: Resident, offloaded: Offloaded, sessions: tuple[str, ...]) -> None:
        if self._files and offloaded.source is resident and (data := self._export(resident)) is not None:
            offloaded.source = None
            self._files.write(offloaded, sessions[0], data)
            for session in sessions[1:]:
                self._files.share(offloaded, sessions[:1], session)
            self._files.stamp(offloaded, sessions)

    def _renew(self, resident: Resident, offloaded: Offloaded, sessions: tuple[str, ...], user: str) -> None:
        """Only its user gets a lost file back: the other sessions may have been deleted through another replica."""
        assert self._files
        if not self._files.stamp_of(offloaded, user):
            if (data := self._export(resident)) is None:
                offloaded.renewed = 0.0
                return
            self._files.write(offloaded, user, data)
        self._files.stamp(offloaded, sessions)

    def _load(
        self, offloaded: Offloaded, in_host: Future[Bytes | None] | None, sessions: tuple[str, ...], page: int
    ) -> bool:
        try:
            data = in_host.result() if in_host and in_host.done() else None
            if data is None and self._files:
                data = self._files.read(offloaded, sessions)
            if data is not None:
                self._memory.load(page, data)
        except Exception:
            log.exception("Could not restore a page of the KV cache")
            return False
        return data is not None
