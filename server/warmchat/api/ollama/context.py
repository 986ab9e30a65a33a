"""The `context` of `/api/generate`, an array of numbers that stands for the conversation so far.

Ollama's are the prompt's tokens, which would show a client the server's system prompt. Ours spell the messages as
JSON, three bytes to a number.
"""

import json
from collections.abc import Sequence
from typing import Any

from warmchat.api.common.errors import invalid
from warmchat.protocol.codecs import whole_characters
from warmchat.protocol.messages import Message, text_of

WIDTH = 3


def context_of(messages: Sequence[Message]) -> list[int]:
    data = json.dumps([[each["role"], text_of(each)] for each in messages], ensure_ascii=False).encode()
    data += b" " * (-len(data) % WIDTH)
    return [int.from_bytes(data[start : start + WIDTH]) for start in range(0, len(data), WIDTH)]


def messages_in(context: list[Any]) -> list[tuple[str, str]]:
    """Each one's role and text. They are a client's input, and still to be validated."""
    try:
        pairs = json.loads(b"".join(int.to_bytes(number, WIDTH) for number in context) or "[]")
        return [(whole_characters(role), whole_characters(text)) for role, text in pairs]
    except (ValueError, TypeError, OverflowError, AttributeError, RecursionError):
        raise invalid("context", "it was not made by this server: leave it out, to begin afresh") from None
