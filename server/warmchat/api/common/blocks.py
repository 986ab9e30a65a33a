"""Orders an update's parts for the dialects that stream one block of a reply at a time."""

import json
from collections.abc import Iterator
from typing import Literal

from warmchat.protocol.messages import CallPiece
from warmchat.serving.updates import ReplyUpdate

Part = tuple[Literal["reasoning", "text"], str] | tuple[Literal["call"], CallPiece]


def parts_of(update: ReplyUpdate, open_call: str | None) -> Iterator[Part]:
    """`open_call` is the id of the call whose block is open. Its end goes first, as a block is never opened again."""
    yield from (("call", piece) for piece in update.calls if piece["id"] == open_call)
    if update.reasoning:
        yield "reasoning", update.reasoning
    if update.text:
        yield "text", update.text
    yield from (("call", piece) for piece in update.calls if piece["id"] != open_call)


def is_whole(arguments: str) -> bool:
    """Whether these are all of a call's arguments. Those of a call that is dropped never become valid JSON."""
    try:
        json.loads(arguments)
    except ValueError:
        return False
    return True
