"""Brings a prompt's pages back to the device from host memory or disk."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from warmchat.cache.device import DevicePage, DeviceTier
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.disk.finder import Finder
from warmchat.cache.prefix import Node, PrefixIndex, is_worth_loading, match_prefix, partial_pages, whole_pages
from warmchat.cache.tiers import OffloadedPage, Tiers
from warmchat.cache.types import CacheKey


class Restorer:
    def __init__(self, device: DeviceTier, tiers: Tiers, files: PageFiles | None = None) -> None:
        """With `files`, it also finds the pages that other replicas write there."""
        self._device, self._tiers = device, tiers
        self._finder = Finder(files, device.page_size, self._is_known) if files else None
        self._restores: list[list[DevicePage]] = []  # each is a prompt's pages, all held until the last has loaded

    @property
    def is_restoring(self) -> bool:
        return bool(self._restores)

    def on_found(self, callback: Callable[[Node], None]) -> None:
        """See `Finder.on_found`."""
        if self._finder:
            self._finder.on_found = callback

    def find_on_disk(self, tokens: Sequence[int], cache_key: CacheKey) -> Future[None] | None:
        return self._finder.find(tokens[:-1], cache_key) if self._finder else None

    def start(self, tokens: Sequence[int], cache_key: CacheKey) -> list[Future[bool]]:
        """Start to load the offloaded pages of `tokens`, if they fit. Return all of their loads that are under way."""
        device, tiers = self._device, self._tiers
        self.adopt_found()
        if not tiers.index.by_digest and not tiers.anonymous:
            return []
        indexes: list[PrefixIndex[Any]] = [device.index, tiers.index]
        matches = list(match_prefix(indexes, tokens[:-1], cache_key, device.page_size))
        last_whole = next((node for node, count in reversed(matches) if count == device.page_size), None)
        if tiers.anonymous and self._identify_files(tokens, cache_key, last_whole):
            matches = list(match_prefix(indexes, tokens[:-1], cache_key, device.page_size))
        nodes = [node for node, count in matches if is_worth_loading(node.tokens[:count], device.page_size)]
        on_device = [node.page for node in nodes if isinstance(node, DevicePage)]
        if len(on_device) < len(nodes) and device.has_room(len(tokens), on_device, cache_key):
            return self.load(nodes)
        return _loads([node for node in nodes if isinstance(node, DevicePage)])

    def load(self, nodes: Sequence[DevicePage | OffloadedPage]) -> list[Future[bool]]:
        """Hold them all on the device until the offloaded ones have loaded. The caller has checked that they fit."""
        for node in nodes:
            if isinstance(node, DevicePage):
                self._device.hold(node.page)
        held = [self._start_load(node) if isinstance(node, OffloadedPage) else node for node in nodes]
        self._restores.append(held)
        return _loads(held)

    def poll(self) -> None:
        """Release the pages of finished restores. A page that failed to load is dropped from every tier."""
        finished = [nodes for nodes in self._restores if all(load.done() for load in _loads(nodes))]
        for nodes in finished:
            self._restores.remove(nodes)
            for node in reversed(nodes):  # so that a page is evicted before the pages that lead to it
                if node.is_ready:
                    node.loading = None
                elif node.is_valid:
                    self._device.invalidate(node.page)
                    self._tiers.discard(node.digest)
                self._device.release(node.page)

    def forget_freed(self) -> list[Future[Any]]:
        """Keep no text of the pages that were freed while they load. Return the loads and searches under way."""
        for nodes in self._restores:
            for position, node in enumerate(nodes):
                if not node.is_valid:
                    nodes[position] = replace(node, parent=b"", tokens=[], digest=b"")
        searches = self._finder.under_way if self._finder else []
        return [*searches, *(load for nodes in self._restores for load in _loads(nodes))]

    def abandon(self) -> None:
        """Wait until no load is writing to the pool, and forget all restores. The caller clears the device tier."""
        wait([load for nodes in self._restores for load in _loads(nodes)])
        self._restores = []

    def close(self) -> None:
        if self._finder:
            self._finder.close()

    def adopt_found(self) -> None:
        """Add the files that searches have found to the disk tier."""
        while self._finder and not self._finder.found.empty():
            self._tiers.adopt(reversed(self._finder.found.get()))

    def _identify_files(self, tokens: Sequence[int], cache_key: CacheKey, after: Node | None) -> bool:
        """Index the anonymous files that continue `tokens` from the page `after`. Return whether there were any."""
        tiers, size, anonymous = self._tiers, self._device.page_size, len(self._tiers.anonymous)
        for page in whole_pages(tokens, cache_key, size, after):
            if not tiers.find(page) and page.digest not in self._device.index.by_digest:
                break
            after = page
        for page in partial_pages(tokens, cache_key, size, after):
            if tiers.find(page):
                break
        return len(tiers.anonymous) < anonymous

    def _start_load(self, offloaded: OffloadedPage) -> DevicePage:
        node = DevicePage(
            offloaded.parent, offloaded.tokens, offloaded.digest, offloaded.depth, set(offloaded.sessions)
        )
        node.page = self._device.take()
        node.origin = "host" if offloaded in self._tiers.host else "disk"
        node.loading = self._tiers.load(offloaded, node.page)
        self._device.add(node)
        return node

    def _is_known(self, digest: bytes) -> bool:
        """The finder's threads call it with no lock. An answer that is out of date costs only time."""
        return digest in self._device.index.by_digest or self._tiers.has(digest)


def _loads(nodes: list[DevicePage]) -> list[Future[bool]]:
    return [node.loading for node in nodes if node.loading]
