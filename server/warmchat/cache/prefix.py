"""Finds pages by the tokens that lead up to and fill them."""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmchat.cache.interface import common_prefix


def chain(parent: bytes, tokens: Sequence[int]) -> bytes:
    """A page's digest. The first page's parent is the salt, so equal digests mean equal KV and the same owner."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


@dataclass(slots=True, eq=False)
class Entry:
    page: int
    parent: bytes
    tokens: list[int]  # fewer than a page's worth at the end of a sequence
    digest: bytes
    sessions: set[str] = field(default_factory=set)  # those that have used it


class PrefixIndex:
    def __init__(self) -> None:
        self.by_page: dict[int, Entry] = {}
        self._children: dict[bytes, dict[bytes, Entry]] = {}

    def find(self, parent: bytes, tokens: Sequence[int]) -> tuple[Entry | None, int]:
        """The page after `parent` that shares the most leading `tokens`, and how many it shares."""
        children = self._children.get(parent, {})
        if exact := children.get(chain(parent, tokens)):
            return exact, len(tokens)
        best, shared = None, 0
        for entry in children.values():
            if (length := common_prefix(entry.tokens, tokens)) > shared:
                best, shared = entry, length
        return best, shared

    def add(self, page: int, parent: bytes, tokens: Sequence[int]) -> Entry:
        entry = self.by_page[page] = Entry(page, parent, list(tokens), chain(parent, tokens))
        self._children.setdefault(parent, {})[entry.digest] = entry
        return entry

    def remove(self, page: int) -> None:
        if entry := self.by_page.pop(page, None):
            siblings = self._children[entry.parent]
            del siblings[entry.digest]
            if not siblings:
                del self._children[entry.parent]
