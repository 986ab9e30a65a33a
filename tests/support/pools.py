"""A paged cache whose KV is a hash of each token's whole prefix, so that a wrong page is always noticed."""

import zlib
from concurrent.futures import wait

from tests.support.scripted import PAGE, TokenPages
from warmchat.cache.disk.files import PageFiles
from warmchat.cache.interface import Claim
from warmchat.cache.paged import PagedCache


def kv_of(tokens, position, claim):
    salt = b"" if position < claim.shared else claim.salt
    return zlib.crc32(salt + repr(tokens[: position + 1]).encode())


class Pool:
    def __init__(self, pages, host=0, disk=0, folder=None, identity="model"):
        self.memory = TokenPages(pages)
        self.cache = PagedCache(pages, self.memory)
        self.files = PageFiles(folder, identity, self.memory.page_bytes) if folder else None
        self.cache.add_tiers(host, self.files, disk, pages * PAGE)

    def start(self, tokens, salt=b"a", session="s", **claimed):
        claim = Claim(salt, session, **claimed)
        wait(filter(None, [self.cache.look_for(tokens, claim)]))
        wait(self.cache.restore(tokens, claim))
        self.cache.tend()
        if lease := self.cache.acquire(tokens, claim):
            for position in range(lease.reused, len(tokens)):
                self.memory.pool[lease.pages[position // PAGE], position % PAGE] = kv_of(tokens, position, claim)
        return lease

    def end(self, lease, tokens):
        for position in range(len(tokens)):
            assert self.memory.pool[lease.pages[position // PAGE], position % PAGE] == kv_of(
                tokens, position, lease.claim
            )
        self.cache.release(lease, tokens)

    def reused(self, tokens, **names):
        lease = self.start(list(tokens), **names)
        self.end(lease, list(tokens))
        return lease.reused

    def flush(self):
        self.cache.forget("nobody").result()
