"""Lets a parser be written as if it had the whole text: it is a generator, which yields when it must wait for more."""

from collections.abc import Callable, Generator
from functools import lru_cache
from string import printable
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Write = Callable[[str], None]
Pattern: TypeAlias = Any  # of the `regex` package, which unlike `re` can tell that a text may yet match
Match: TypeAlias = Any

TOKEN_CHARACTERS = 32  # more than most tokens have


class Malformed(Exception):
    """The text is not the call that it began as."""


@lru_cache(256)
def _plain_characters(pattern: Pattern) -> frozenset[str]:
    """The ASCII characters with which no match can begin. Checking for them is much quicker than a search."""
    return frozenset(character for character in printable if not pattern.match(character, partial=True))


class Scanner:
    """No pattern may look behind, or match a text if it would also match that text and more."""

    def __init__(self) -> None:
        self.text, self.position = "", 0
        self.has_ended = False
        self.is_complete = False  # the model ended the text, and no limit did

    @property
    def unread(self) -> str:
        return self.text[self.position :]

    def match(self, pattern: Pattern) -> Reading[Match | None]:
        """Read `pattern`, if that is what comes next."""
        while (found := pattern.match(self.text, self.position, partial=not self.has_ended)) and found.partial:
            yield
        if found:
            self.position = found.end()
        return found

    def expect(self, pattern: Pattern) -> Reading[Match]:
        if not (found := (yield from self.match(pattern))):
            raise Malformed
        return found

    def until(self, pattern: Pattern, write: Write) -> Reading[Match | None]:
        """Read through the next match of `pattern`, and write the text before it as that comes.

        If the text ends first, whatever might have begun a match is left unread.
        """
        plain = _plain_characters(pattern)
        while True:
            found = None
            if len(self.text) - self.position > TOKEN_CHARACTERS or not plain.issuperset(self.text[self.position :]):
                # `regex` would otherwise give up the GIL for each token, which costs far more than the search.
                found = pattern.search(self.text, self.position, partial=True, concurrent=False)
            start = found.start() if found else len(self.text)
            if start > self.position:
                write(self.text[self.position : start])
            if found and not found.partial:
                self.position = found.end()
                return found
            self.position = start
            if self.has_ended:
                return None
            yield

    def is_cut_short(self, pattern: Pattern) -> bool:
        """Whether the text has ended where `pattern` was still possible."""
        return self.has_ended and bool(pattern.match(self.text, self.position, partial=True))
