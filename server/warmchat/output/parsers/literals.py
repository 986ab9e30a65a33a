"""Reads values in JSON's, Python's or Gemma's syntax, and writes them as `json.dumps` would while they come."""

import json
import math
from typing import Any

import regex

from warmchat.output.formats.markup import GEMMA_QUOTE
from warmchat.output.parsers.scanner import Malformed, Reading, Scanner, Write
from warmchat.protocol.codecs import whole_characters

MAX_DEPTH = 30
CONSTANTS = {"true": True, "false": False, "null": None, "none": None}
ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "/": "/", "\\": "\\", '"': '"', "'": "'"}

QUOTES = rf"""["']|{regex.escape(GEMMA_QUOTE)}"""
VALUE = regex.compile(rf"\s*(?:(?P<quote>{QUOTES})|(?P<bracket>[\[{{])|(?P<word>[\w.+-]+)(?=[^\w.+-]))")
KEY = regex.compile(rf"""\s*(?:(?P<quote>{QUOTES})|(?P<word>[^\s:=,<"'{{}}()\[\]][^\n:=,<"'{{}}()\[\]]*)(?=[:=]))""")
STRING_STOPS = {
    **{quote: regex.compile(rf"{quote}|\\(?:u[0-9A-Fa-f]{{4}}|x[0-9A-Fa-f]{{2}}|[^ux])") for quote in "\"'"},
    GEMMA_QUOTE: regex.compile(regex.escape(GEMMA_QUOTE)),
}
ASSIGN, COMMA, BEFORE_CLOSING = regex.compile(r"\s*[:=]"), regex.compile(r"\s*,"), regex.compile(r"\s*(?=[)\]}])")
OPEN_OBJECT, CLOSE_OBJECT, CLOSE_ARRAY = regex.compile(r"\s*\{"), regex.compile(r"\s*\}"), regex.compile(r"\s*\]")


def dump(value: Any) -> str:
    return whole_characters(json.dumps(value, ensure_ascii=False, allow_nan=False))


def escaping(write: Write) -> Write:
    """Writes text into a JSON string."""
    return lambda text: write(dump(text)[1:-1])


def word_value(word: str) -> Any:
    """A number or a constant. Raises `Malformed` for any other word."""
    if word.lower() in CONSTANTS:
        return CONSTANTS[word.lower()]
    try:
        number = json.loads(word)
    except (ValueError, RecursionError):
        raise Malformed from None
    if not (isinstance(number, int) or (isinstance(number, float) and math.isfinite(number))):
        raise Malformed
    return number


def read_value(scanner: Scanner, write: Write, depth: int = 0) -> Reading[None]:
    found = yield from scanner.expect(VALUE)
    if found["word"]:
        write(dump(word_value(found["word"])))
    elif found["quote"]:
        write('"')
        yield from _read_string(scanner, found["quote"], escaping(write))
        write('"')
    elif depth >= MAX_DEPTH:
        raise Malformed
    elif found["bracket"] == "{":
        write("{")
        yield from read_members(scanner, write, depth + 1)
        yield from scanner.expect(CLOSE_OBJECT)
        write("}")
    else:
        write("[")
        count = 0
        while (yield from has_item(scanner, count)):
            write(", " if count else "")
            yield from read_value(scanner, write, depth + 1)
            count += 1
        yield from scanner.expect(CLOSE_ARRAY)
        write("]")


def read_members(scanner: Scanner, write: Write, depth: int = 0) -> Reading[None]:
    """An object's members, or a call's keyword arguments, without the brackets around them."""
    count = 0
    while (yield from has_item(scanner, count)):
        key = yield from read_key(scanner)
        write(f"{', ' if count else ''}{dump(key)}: ")
        yield from read_value(scanner, write, depth)
        count += 1


def has_item(scanner: Scanner, count: int) -> Reading[bool]:
    """Whether another item follows the `count` that have been read. If so, its comma is read."""
    if count and not (yield from scanner.match(COMMA)):
        return False
    return not (yield from scanner.match(BEFORE_CLOSING))


def read_key(scanner: Scanner) -> Reading[str]:
    """With the colon after it."""
    found = yield from scanner.expect(KEY)
    parts = [found["word"].rstrip()] if found["word"] else []
    if found["quote"]:
        yield from _read_string(scanner, found["quote"], parts.append)
    yield from scanner.expect(ASSIGN)
    return "".join(parts)


def _read_string(scanner: Scanner, quote: str, write: Write) -> Reading[None]:
    high_surrogate = ""  # waits for the escape that completes it

    def write_after_surrogate(text: str) -> None:
        nonlocal high_surrogate
        text, high_surrogate = high_surrogate + text, ""
        if text and "\ud800" <= text[-1] < "\udc00":
            text, high_surrogate = text[:-1], text[-1]
        write(whole_characters(text))

    while found := (yield from scanner.until(STRING_STOPS[quote], write_after_surrogate)):
        if (stop := found[0]) == quote:
            write(whole_characters(high_surrogate))
            return
        write_after_surrogate(chr(int(stop[2:], 16)) if stop[1] in "ux" else ESCAPES.get(stop[1], stop))
    raise Malformed
