"""Builds and encodes `send` and `prepare` frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from warmchat.client.errors import ChatError
from warmchat.protocol.codecs import Codec, Frame, cleaned
from warmchat.protocol.errors import Refusal

DEEPEST = 200

Objects = Sequence[Mapping[str, Any]]


def input_content(content: str | Objects | None) -> object:
    return content if content is None or isinstance(content, str) else list(content)


def input_fields(
    content: str | Objects | None, messages: Objects | None, parent: str | None, options: Mapping[str, Any] | None
) -> Frame:
    return {
        "parent": parent,
        "content": input_content(content),
        "messages": messages and [dict(message) for message in messages],
        "options": dict(options or {}),
    }


def encode(frame: Frame, codec: Codec, frame_bytes: int) -> str | bytes:
    try:
        data = codec.encode(cleaned(frame, DEEPEST))
    except (TypeError, ValueError, OverflowError, Refusal) as error:
        raise ChatError("invalid", f"cannot send this turn: {error}") from None
    size = len(data.encode() if isinstance(data, str) else data)
    if size > frame_bytes:  # the server would close the socket
        raise ChatError("invalid", f"the turn is {size} bytes, and the server takes {frame_bytes}")
    return data
