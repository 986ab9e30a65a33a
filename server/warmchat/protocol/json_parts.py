"""Encodes a large document as JSON in small parts. The encoder keeps the GIL for all of each call."""

from collections.abc import Iterator
from typing import Any

from warmchat.protocol.codecs import JSON
from warmchat.workers import LARGE, is_large


def json_parts(value: Any) -> Iterator[str]:
    """Joined, they are `JSON.encode(value)`."""
    if not (isinstance(value, str | list | dict) and is_large(value)):
        yield str(JSON.encode(value))
    elif isinstance(value, str):
        yield '"'
        yield from (str(JSON.encode(value[start : start + LARGE]))[1:-1] for start in range(0, len(value), LARGE))
        yield '"'
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from json_parts(item)
        yield "]"
    else:
        for index, (name, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{JSON.encode(name)!s}:"
            yield from json_parts(item)
        yield "}"
