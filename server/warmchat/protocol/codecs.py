"""Frames as JSON text and as MessagePack bytes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack

from warmchat.protocol.errors import Refusal

Frame = dict[str, Any]

LONE_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Codec:
    subprotocol: str
    binary: bool
    encode: Callable[[Frame], str | bytes]
    _parse: Callable[[Any], Any]

    def decode(self, data: str | bytes) -> Frame:
        if isinstance(data, bytes) != self.binary:
            raise Refusal("bad_frame", f"{self.subprotocol} takes {'binary' if self.binary else 'text'} frames")
        try:
            frame = self._parse(data)
        except (RecursionError, msgpack.StackError):
            raise Refusal("bad_frame", "the frame is nested too deeply") from None
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            name = "MessagePack" if self.binary else "JSON"
            raise Refusal("bad_frame", f"the frame is not valid {name}: {error or type(error).__name__}") from None
        if not isinstance(frame, dict):
            raise Refusal("bad_frame", f"a frame is an object with a type, got {type(frame).__name__}")
        return frame


JSON = Codec(
    "warmchat.v1.json",
    False,
    json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode,
    json.loads,
)
MSGPACK = Codec(
    "warmchat.v1.msgpack", True, msgpack.packb, lambda data: msgpack.unpackb(data, unicode_errors="surrogatepass")
)
CODECS = {codec.subprotocol: codec for codec in (JSON, MSGPACK)}


def whole_characters(text: str) -> str:
    """Read half a surrogate pair, as JavaScript leaves when it cuts a string, as U+FFFD."""
    if text.isascii() or not LONE_SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def cleaned(frame: Frame, max_nesting: int, max_values: int) -> Frame:
    """A frame from a client, with whole characters only, or a refusal if it is too deep or too wide."""
    left = max_values

    def clean(value: Any, depth: int) -> Any:
        nonlocal left
        if isinstance(value, str):
            return whole_characters(value)
        if not isinstance(value, dict | list):
            return value
        left -= len(value)
        if left < 0:
            raise Refusal("bad_frame", f"the frame holds more than {max_values} values (--max-frame-values)")
        if depth > max_nesting:
            raise Refusal("bad_frame", f"the frame is nested more than {max_nesting} deep (--max-nesting)")
        if isinstance(value, list):
            return [clean(item, depth + 1) for item in value]
        if not all(isinstance(key, str) for key in value):
            raise Refusal("bad_frame", "an object's keys must be strings")
        return {whole_characters(key): clean(item, depth + 1) for key, item in value.items()}

    result: Frame = clean(frame, 1)
    return result
