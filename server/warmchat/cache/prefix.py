"""The prefix index: finds a page by its own tokens and all those before it, through a chain of hashes."""

import bisect
import hashlib
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from warmchat.cache.types import NO_SESSION, CacheKey, common_prefix

DAY = 86400
LIFETIME, LIFETIME_WITHOUT_SESSION = 14 * DAY, DAY  # since last use
DIGEST_BYTES = 32


def root_digest(cache_key: CacheKey) -> bytes:
    """Where the hash chain starts, so that every digest depends on the namespace."""
    return cache_key.namespace.to_bytes(DIGEST_BYTES, "little")


def page_digest(parent: bytes, tokens: Sequence[int]) -> bytes:
    """Equal digests mean equal KV and, past the shared tokens, the same salt.

    Never store or log one: the key of the page's file follows from it.
    """
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=DIGEST_BYTES).digest()


def salted_parent(cache_key: CacheKey, previous: bytes, depth: int, page_size: int) -> bytes:
    """The parent digest of the page at `depth`: the previous page's, salted at the first page not wholly shared."""
    if cache_key.salt and depth == cache_key.shared_length // page_size:
        return hashlib.blake2b(previous + cache_key.salt, digest_size=DIGEST_BYTES, person=b"salt").digest()
    return previous


def page_session(cache_key: CacheKey, depth: int, page_size: int) -> str:
    """The session that the page at `depth` is kept for. A wholly shared page belongs to none."""
    return NO_SESSION if depth < cache_key.shared_length // page_size else cache_key.session


def is_worth_loading(tokens: Sequence[int], page_size: int) -> bool:
    """Whether loading a page for these of its tokens is quicker than computing them.

    A negative one is a placeholder, for which a whole image may have to be encoded.
    """
    return len(tokens) > page_size // 4 or min(tokens) < 0


@dataclass(slots=True, eq=False)
class Node:
    """One page of KV, in any tier."""

    parent: bytes
    tokens: list[int]  # fewer than a full page at the end of a sequence
    digest: bytes
    depth: int  # how many pages come before it
    sessions: set[str] = field(default_factory=set)  # those that have used it
    last_used: float = field(default_factory=time.time)

    def has_expired(self, now: float) -> bool:
        return now - self.last_used > (LIFETIME_WITHOUT_SESSION if self.sessions == {NO_SESSION} else LIFETIME)


NodeT = TypeVar("NodeT", bound=Node)
BY_TOKENS = attrgetter("tokens")


class Match(NamedTuple, Generic[NodeT]):
    node: NodeT
    length: int  # how many of its leading tokens match


class PrefixIndex(Generic[NodeT]):
    def __init__(self) -> None:
        self.by_digest: dict[bytes, NodeT] = {}
        # By parent digest. Sorted by tokens, so the best match for any tokens is next to where they would go.
        self._children: dict[bytes, list[NodeT]] = {}

    def nodes(self) -> list[NodeT]:
        """A copy, so the caller may remove nodes while it iterates."""
        return list(self.by_digest.values())

    def children(self, parent: bytes) -> list[NodeT]:
        """A copy, so the caller may remove them while it iterates."""
        return list(self._children.get(parent, ()))

    def best_match(self, parent: bytes, tokens: list[int]) -> Match[NodeT] | None:
        """The child of `parent` that shares the most leading `tokens`, if one shares any."""
        children = self._children.get(parent, [])
        position = bisect.bisect_left(children, tokens, key=BY_TOKENS)
        best, best_length = None, 0
        for node in children[max(0, position - 1) : position + 1]:
            length = common_prefix(node.tokens, tokens)
            if length > best_length:
                best, best_length = Match(node, length), length
        return best

    def superseded_by(self, node: Node) -> NodeT | None:
        """A partial page whose tokens `node` begins with, and that no other session has used."""
        children = self._children.get(node.parent, [])
        position = bisect.bisect_left(children, node.tokens, key=BY_TOKENS)
        if position == 0:
            return None
        shorter = children[position - 1]
        if shorter.tokens[-1] < 0:  # an image ends here, and it is kept for prompts that go on in another way
            return None
        if shorter.sessions <= node.sessions and node.tokens[: len(shorter.tokens)] == shorter.tokens:
            return shorter
        return None

    def add(self, node: NodeT) -> None:
        self.by_digest[node.digest] = node
        bisect.insort(self._children.setdefault(node.parent, []), node, key=BY_TOKENS)

    def remove(self, node: NodeT) -> None:
        del self.by_digest[node.digest]
        siblings = self._children[node.parent]
        del siblings[bisect.bisect_left(siblings, node.tokens, key=BY_TOKENS)]
        if not siblings:
            del self._children[node.parent]


def whole_pages(
    tokens: Sequence[int], cache_key: CacheKey, page_size: int, after: Node | None = None
) -> Iterator[Node]:
    """What identifies each page that `tokens` fill, whether or not it is cached. `after` is one of those pages."""
    digest, first = _next_place(cache_key, after)
    for depth in range(first, len(tokens) // page_size):
        page_tokens = list(tokens[depth * page_size : (depth + 1) * page_size])
        parent = salted_parent(cache_key, digest, depth, page_size)
        digest = page_digest(parent, page_tokens)
        yield Node(parent, page_tokens, digest, depth, {page_session(cache_key, depth, page_size)})


def partial_pages(tokens: Sequence[int], cache_key: CacheKey, page_size: int, after: Node | None) -> Iterator[Node]:
    """Each partial page that could follow `after` and is worth loading for `tokens`, the longest first."""
    previous, depth = _next_place(cache_key, after)
    parent = salted_parent(cache_key, previous, depth, page_size)
    rest = list(tokens[depth * page_size : (depth + 1) * page_size - 1])
    for length in range(len(rest), 0, -1):
        if not is_worth_loading(start := rest[:length], page_size):
            return
        yield Node(parent, start, page_digest(parent, start), depth, {page_session(cache_key, depth, page_size)})
        if parent != previous and length == cache_key.shared_length % page_size:  # the end of the server's own tokens
            yield Node(previous, start, page_digest(previous, start), depth, {NO_SESSION})


def last_page(tokens: Sequence[int], cache_key: CacheKey, page_size: int, whole: Sequence[Node]) -> Node:
    """Likewise the page that `tokens` end in, which may be partial. `whole` starts with their `whole_pages`."""
    depth, rest = divmod(len(tokens), page_size)
    if not rest:
        return whole[depth - 1]
    previous, _ = _next_place(cache_key, whole[depth - 1] if depth else None)
    parent, own = salted_parent(cache_key, previous, depth, page_size), list(tokens[-rest:])
    return Node(parent, own, page_digest(parent, own), depth, {page_session(cache_key, depth, page_size)})


def _next_place(cache_key: CacheKey, after: Node | None) -> tuple[bytes, int]:
    """The unsalted parent digest and the depth of the page that follows `after`, or of the first page."""
    return (after.digest, after.depth + 1) if after else (root_digest(cache_key), 0)


def match_prefix(
    indexes: Sequence[PrefixIndex[NodeT]], tokens: Sequence[int], cache_key: CacheKey, page_size: int
) -> Iterator[Match[NodeT]]:
    """The cached pages that `tokens` begin with. Only the last may be partial. In a tie, the earlier index wins."""
    previous = root_digest(cache_key)
    for depth, start in enumerate(range(0, len(tokens), page_size)):
        page_tokens = list(tokens[start : start + page_size])
        parent = salted_parent(cache_key, previous, depth, page_size)
        digest = page_digest(parent, page_tokens)
        node = next((index.by_digest[digest] for index in indexes if digest in index.by_digest), None)
        if node and len(page_tokens) == page_size:
            yield Match(node, page_size)
            previous = digest
            continue
        candidates = [index.best_match(parent, page_tokens) for index in indexes]
        if parent != previous:
            # The salt starts at this page. An unsalted page may still supply its shared tokens, but never more.
            shared_tokens = page_tokens[: cache_key.shared_length % page_size]
            candidates += [index.best_match(previous, shared_tokens) for index in indexes]
        if matches := [match for match in candidates if match]:
            yield max(matches, key=attrgetter("length"))
        return
