"""Finds pages by the tokens that lead up to and fill them."""

import bisect
import hashlib
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from warmchat.cache.interface import NO_SESSION, CacheKey, common_prefix

DAY = 86400
LIFETIME, LIFETIME_WITHOUT_SESSION = 14 * DAY, DAY  # since last use


def root_digest(cache_key: CacheKey) -> bytes:
    """Where the hash chain starts, so that every digest depends on the namespace."""
    return cache_key.namespace.to_bytes(16, "little")


def chain(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A page's digest. The salt is mixed in on the way, so equal digests mean equal KV and the same owner."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


def parent_for(cache_key: CacheKey, previous: bytes, depth: int, page_size: int) -> bytes:
    """The salt comes in at the first page that is not wholly the server's own."""
    if cache_key.salt and depth == cache_key.shared_length // page_size:
        return hashlib.blake2b(previous + cache_key.salt, digest_size=16, person=b"salt").digest()
    return previous


@dataclass(slots=True, eq=False)
class Node:
    """A page's worth of KV, wherever it is."""

    parent: bytes
    tokens: list[int]  # fewer than a page's worth at the end of a sequence
    digest: bytes
    depth: int  # pages before it
    sessions: set[str] = field(default_factory=set)  # those that have used it
    used: float = field(default_factory=time.time)

    def has_expired(self, now: float) -> bool:
        return now - self.used > (LIFETIME_WITHOUT_SESSION if self.sessions == {NO_SESSION} else LIFETIME)


Kind = TypeVar("Kind", bound=Node)
BY_TOKENS = attrgetter("tokens")


class PrefixIndex(Generic[Kind]):
    def __init__(self) -> None:
        self.by_digest: dict[bytes, Kind] = {}
        self._children: dict[bytes, list[Kind]] = {}  # sorted, so the nearest to any tokens is a neighbour

    def nearest(self, parent: bytes, tokens: list[int]) -> tuple[Kind | None, int]:
        """The page after `parent` that shares the most leading `tokens`, and how many it shares."""
        children = self._children.get(parent, [])
        place = bisect.bisect_left(children, tokens, key=BY_TOKENS)
        best, shared = None, 0
        for node in children[max(0, place - 1) : place + 1]:
            if (length := common_prefix(node.tokens, tokens)) > shared:
                best, shared = node, length
        return best, shared

    def outgrown_by(self, node: Node) -> Kind | None:
        """A shorter page that `node` begins with, and that no other session has used."""
        children = self._children.get(node.parent, [])
        place = bisect.bisect_left(children, node.tokens, key=BY_TOKENS)
        if place and (before := children[place - 1]).sessions <= node.sessions:
            return before if node.tokens[: len(before.tokens)] == before.tokens else None
        return None

    def add(self, node: Kind) -> None:
        self.by_digest[node.digest] = node
        bisect.insort(self._children.setdefault(node.parent, []), node, key=BY_TOKENS)

    def remove(self, node: Kind) -> None:
        del self.by_digest[node.digest]
        siblings = self._children[node.parent]
        del siblings[bisect.bisect_left(siblings, node.tokens, key=BY_TOKENS)]
        if not siblings:
            del self._children[node.parent]


def follow(
    indexes: Sequence[PrefixIndex[Kind]], tokens: Sequence[int], cache_key: CacheKey, page_size: int
) -> Iterator[tuple[Kind, int]]:
    """The pages that begin `tokens`, with how many of them each holds. Where they tie, the earlier index wins."""
    previous = root_digest(cache_key)
    for depth, start in enumerate(range(0, len(tokens), page_size)):
        own, parent = list(tokens[start : start + page_size]), parent_for(cache_key, previous, depth, page_size)
        digest = chain(parent, own)
        whole = next((index.by_digest[digest] for index in indexes if digest in index.by_digest), None)
        if whole and len(own) == page_size:
            yield whole, page_size
            previous = digest
            continue
        found = [index.nearest(parent, own) for index in indexes]
        if parent != previous:  # the end of the server's own tokens, and never more
            found += [index.nearest(previous, own[: cache_key.shared_length % page_size]) for index in indexes]
        node, count = max(found, key=lambda match: match[1])
        if node:
            yield node, count
        return
