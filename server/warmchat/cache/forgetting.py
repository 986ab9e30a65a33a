"""Chooses the pages that go when a session is forgotten.

A page stays only if another session has used it. Requests without a session do not keep it, as nothing can delete them.
Their pages that continue the session's text go too: those repeat the end of it, or carry a digest of it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from warmchat.cache.prefix import Node, NodeT, PrefixIndex
from warmchat.cache.types import NO_SESSION, common_prefix


def has_no_session(node: Node) -> bool:
    return node.sessions <= {NO_SESSION}


def disown(nodes: Iterable[NodeT], session: str) -> list[NodeT]:
    """Take the session off these pages, and return those of its pages that no other session has used."""
    used = [node for node in nodes if session in node.sessions]
    for node in used:
        node.sessions.remove(session)
    return list(filter(has_no_session, used))


def pages_to_forget(indexes: Sequence[PrefixIndex[Any]], session: str) -> set[Node]:
    """Take the session off every page in these indexes, and return the pages that must be dropped."""
    own: list[Node] = disown([node for index in indexes for node in index.nodes()], session)
    pending = [*own, *(other for node in own for other in _overlapping(indexes, node))]
    dropped: set[Node] = set()
    while pending:
        node = pending.pop()
        if node not in dropped and has_no_session(node):
            dropped.add(node)
            pending += [child for index in indexes for child in index.children(node.digest)]
    return dropped


def _overlapping(indexes: Sequence[PrefixIndex[Any]], node: Node) -> Iterator[Node]:
    """The pages in the same place as `node` that are an equal, a shorter or a longer version of it."""
    for index in indexes:
        for other in filter(has_no_session, index.children(node.parent)):
            if common_prefix(other.tokens, node.tokens) == min(len(other.tokens), len(node.tokens)):
                yield other
