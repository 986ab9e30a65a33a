"""Encodes and decodes frames, as JSON text or MessagePack bytes."""

import base64
import itertools
import json
import json.scanner
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack

from warmchat.errors import first_line
from warmchat.protocol.errors import Refusal
from warmchat.workers import release_gil_for

Frame = dict[str, Any]

CONTAINERS = (dict, list)
MAX_UNINTERRUPTED = 256 << 10  # characters; `json.loads` keeps the GIL for up to 10 ms on this many
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
JSON_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)


class TooWide(Refusal):
    def __init__(self, max_values: int) -> None:
        super().__init__("bad_frame", f"the frame holds more than {max_values} values (--max-frame-values)")


def _ascii(number: str) -> str:
    """The scanner that is written in Python also takes the digits of other scripts."""
    if not number.isascii():
        raise ValueError("a number has digits other than 0 to 9")
    return number


def _loads_interruptibly(text: str) -> Any:
    """Parse with the standard library's scanner that is written in Python, so that other threads can run meanwhile.

    It is slower than the one in C, but that keeps the GIL for the whole text, and so stalls every reply.
    """
    decoder: Any = json.JSONDecoder(parse_int=lambda n: int(_ascii(n)), parse_float=lambda n: float(_ascii(n)))
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder.decode(text)


def _most_values(text: str) -> int:
    return sum(text.count(mark) for mark in ",[{")


def _parse_json(text: str, max_values: int | None) -> Any:
    if not max_values:
        return json.loads(text)
    if len(text) > max_values and _most_values(text) > max_values:
        bare, strings = JSON_STRING.subn("", text, count=2 * max_values + 1)
        if strings > 2 * max_values or _most_values(bare) > max_values:
            raise TooWide(max_values)
    if len(text) <= MAX_UNINTERRUPTED:
        return json.loads(text)
    release_gil_for(len(text))  # after decoding the bytes and counting, as one long string is still read in one call
    return _loads_interruptibly(text)


def _parse_msgpack(data: bytes, max_values: int | None) -> Any:
    seen = 0

    def count(container: Any) -> Any:
        nonlocal seen
        seen += len(container) or 1
        if max_values and seen > max_values:
            raise TooWide(max_values)
        return container

    def refuse(code: int, _data: bytes) -> None:
        raise ValueError(f"it has the extension type {code}")

    if not max_values:
        return msgpack.unpackb(data)
    # Walk the frame first. `skip` allocates nothing, and fails if a container declares more items than it holds.
    walker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    walker.feed(data)
    walker.skip()
    limits = {"max_array_len": max_values, "max_map_len": max_values, "max_ext_len": 0}
    hooks = {"list_hook": count, "object_hook": count, "ext_hook": refuse}
    try:
        return msgpack.unpackb(data, unicode_errors="surrogatepass", strict_map_key=False, **limits, **hooks)
    except ValueError as error:
        raise TooWide(max_values) if re.search("max_(array|map)_len", str(error)) else error from None


@dataclass(frozen=True, slots=True)
class Codec:
    subprotocol: str
    binary: bool
    encode: Callable[[Any], str | bytes]
    _parse: Callable[[Any, int | None], Any]

    def decode(self, data: str | bytes, max_values: int | None = None) -> Frame:
        """Pass `max_values` for a frame from a client.

        The limit is checked before the frame is fully built, because building millions of values takes seconds.
        """
        if isinstance(data, bytes) != self.binary:
            raise Refusal("bad_frame", f"{self.subprotocol} takes {'binary' if self.binary else 'text'} frames")
        try:
            frame = self._parse(data, max_values)
        except (RecursionError, msgpack.StackError):
            raise Refusal("bad_frame", "the frame is nested too deeply") from None
        except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
            name = "MessagePack" if self.binary else "JSON"
            raise Refusal("bad_frame", f"the frame is not valid {name}: {first_line(error)}") from None
        if not isinstance(frame, dict):
            raise Refusal("bad_frame", f"a frame is an object with a type, got {type(frame).__name__}")
        return frame


def _base64(value: object) -> str:
    if not isinstance(value, bytes):
        raise TypeError(f"a {type(value).__name__} cannot be sent as JSON")
    return base64.b64encode(value).decode()


JSON = Codec(
    "warmchat.v1.json",
    False,
    json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_base64).encode,
    _parse_json,
)
MSGPACK = Codec("warmchat.v1.msgpack", True, msgpack.packb, _parse_msgpack)
CODECS = {codec.subprotocol: codec for codec in (JSON, MSGPACK)}


def whole_characters(text: str) -> str:
    """Replace each lone surrogate with U+FFFD. JavaScript produces them when it slices a string inside a pair."""
    if text.isascii() or not LONE_SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _check_nesting(frame: Frame, max_nesting: int) -> None:
    level: list[Any] = [frame]
    for _ in range(max_nesting):
        values = itertools.chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        if not (level := [value for value in values if type(value) in CONTAINERS]):
            return
    raise Refusal("bad_frame", f"the frame is nested more than {max_nesting} deep (--max-nesting)")


def cleaned(frame: Frame, max_nesting: int, source: str | bytes = b"") -> Frame:
    """A client's frame with lone surrogates replaced. Raises `Refusal` if it is nested too deeply.

    `source` is what it was decoded from. JSON that escapes no surrogate has none, which saves a copy.
    """
    _check_nesting(frame, max_nesting)
    if isinstance(source, str) and "\\ud" not in source and "\\uD" not in source:
        return frame

    def clean(value: Any) -> Any:
        if isinstance(value, str):
            return whole_characters(value)
        if isinstance(value, list):
            return list(map(clean, value))
        if not isinstance(value, dict):
            return value
        # Integer keys are allowed because MessagePack sends the token ids of `logit_bias` as integers.
        if not all(type(key) in (str, int) for key in value):
            raise Refusal("bad_frame", "an object's keys must be strings")
        return {whole_characters(str(key)): clean(item) for key, item in value.items()}

    result: Frame = clean(frame)
    return result
