"""The interface of a reply parser, and what its implementations share."""

import hashlib
import string
from collections.abc import Container, Sequence
from typing import NamedTuple, Protocol

from warmchat.protocol.messages import Call, CallPiece

ID_LENGTH = 9  # Mistral's templates insist on this many letters and digits
ID_CHARACTERS = string.ascii_letters + string.digits


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""
    calls: Sequence[CallPiece] = ()


class OpenReasoning(NamedTuple):
    """A reasoning block that the reply is in."""

    closing: str  # the markup that would end it
    is_first: bool  # in the reply
    is_at_boundary: bool = True  # the text does not end in a part of a character, or of what may be markup


class Parser(Protocol):
    """Splits a reply's text into content, reasoning and calls. The result does not depend on how it is chunked."""

    calls: list[Call]  # the finished ones
    special_tokens: Container[str]  # the special tokens that it needs to be given as text

    @property
    def open_reasoning(self) -> OpenReasoning | None:
        """None also while the model writes a call inside the block."""

    def push(self, text: str) -> Delta: ...

    def finish(self, *, is_complete: bool) -> Delta:
        """Release the buffered text. Unless the reply `is_complete`, an unfinished call is dropped."""


class Trimmer:
    """Drops the whitespace around a streamed text."""

    def __init__(self, *, leading: bool = True) -> None:
        self._skipping, self.trailing = leading, ""

    def push(self, text: str) -> str:
        text = text.lstrip() if self._skipping else self.trailing + text
        if text:
            self._skipping = False
        self.trailing = text[len(text.rstrip()) :]
        return text.rstrip()


def call_id(source: str) -> str:
    """It depends on `source` alone, so that a reply which is resumed after a crash keeps its calls' ids."""
    digest = hashlib.blake2b(source.encode(), digest_size=ID_LENGTH).digest()
    return "".join(ID_CHARACTERS[byte % len(ID_CHARACTERS)] for byte in digest)


def whole_call(piece: CallPiece) -> Call:
    return {"id": piece["id"], "type": "function", "function": {"name": piece["name"], "arguments": piece["arguments"]}}
