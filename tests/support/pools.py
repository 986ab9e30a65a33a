"""A paged cache whose KV is a hash of each token's whole prefix, so that a wrong page is always noticed."""

import zlib
from concurrent.futures import wait

from tests.support.scripted import PAGE, TokenPages
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.paged import PagedCache
from warmchat.cache.types import CacheKey


def text(number, length=14):
    return list(range(100 * number, 100 * number + length))


def page_files(folder):
    return [path for path in (folder / "kv").rglob("*") if path.is_file()]


def kv_of(tokens, position, cache_key):
    salt = b"" if position < cache_key.shared_length else cache_key.salt
    return zlib.crc32(salt + repr(tokens[: position + 1]).encode())


class Pool:
    def __init__(self, pages, host=0, disk=0, folder=None, identity="model"):
        self.memory = TokenPages(pages)
        self.cache = PagedCache(pages, self.memory)
        self.files = PageFiles(folder, identity, self.memory.page_bytes) if folder else None
        self.cache.add_tiers(host, self.files, disk, pages * PAGE)

    def start(self, tokens, salt=b"a", session="s", **key_fields):
        """Restore and acquire as the scheduler does, and write the KV that was not reused."""
        cache_key = CacheKey(salt, session, **key_fields)
        wait(filter(None, [self.cache.find_on_disk(tokens, cache_key)]))
        wait(self.cache.restore(tokens, cache_key))
        self.cache.poll()
        if allocation := self.cache.acquire(tokens, cache_key):
            for position in range(allocation.reused, len(tokens)):
                self.memory.pool[allocation.pages[position // PAGE], position % PAGE] = kv_of(
                    tokens, position, cache_key
                )
        return allocation

    def end(self, allocation, tokens):
        """Check the KV of every token, and release it."""
        for position in range(len(tokens)):
            assert self.memory.pool[allocation.pages[position // PAGE], position % PAGE] == kv_of(
                tokens, position, allocation.cache_key
            )
        self.cache.release(allocation, tokens)

    def reused(self, tokens, **key_fields):
        allocation = self.start(list(tokens), **key_fields)
        self.end(allocation, list(tokens))
        return allocation.reused

    def flush(self):
        """Wait for all pending copies, as deleting any session does."""
        self.cache.forget("nobody").result()
