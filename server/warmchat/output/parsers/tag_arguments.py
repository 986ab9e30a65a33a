"""Reads arguments that each have an element of their own, and writes them as the members of a JSON object."""

import json
from contextlib import suppress

import regex

from warmchat.output.formats.markup import Tags, pattern_of
from warmchat.output.formats.schema_view import TYPE_NAMES, SchemaView
from warmchat.output.parsers.literals import MAX_DEPTH, dump, escaping, read_value
from warmchat.output.parsers.scanner import Malformed, Match, Pattern, Reading, Scanner, Write

BEFORE_BRACKET = regex.compile(r"\s*(?=[\[{])")
STRING_HINTS = ("true", "string")  # as `$type`
EMPTY_VALUES = {"array": "[]", "object": "{}"}


class TagArguments:
    def __init__(self, scanner: Scanner, tags: Tags, write: Write) -> None:
        self._scanner, self._tags, self._write = scanner, tags, write
        self._open = regex.compile(r"\s*" + pattern_of(tags.open))
        self._before_open = regex.compile(rf"(?=\s*{pattern_of(tags.open)})")
        self._padding = regex.compile(regex.escape(tags.padding))

    def read(self, schema: SchemaView, *, as_items: bool = False, depth: int = 0) -> Reading[None]:
        separator = ""
        while found := (yield from self._scanner.match(self._open)):
            self._write(separator if as_items else f"{separator}{dump(found['key'])}: ")
            yield from self._value(found, schema.item() if as_items else schema.member(found["key"]), depth)
            separator = ", "

    def _value(self, opening: Match, schema: SchemaView, depth: int) -> Reading[None]:
        scanner, types = self._scanner, schema.types
        if not types and opening.groupdict().get("type") in STRING_HINTS:
            types = {"string"}
        close = regex.escape(self._tags.close.strip().replace("$key", opening["key"]))
        yield from scanner.match(self._padding)
        if self._tags.is_nested and types != {"string"} and (first := (yield from scanner.match(self._before_open))):
            if depth >= MAX_DEPTH:
                raise Malformed
            is_array = "array" in types or ("object" not in types and first["key"] == "item")
            self._write("[" if is_array else "{")
            yield from self.read(schema, as_items=is_array, depth=depth + 1)
            self._write("]" if is_array else "}")
        elif types and types <= {"array", "object", "null"} and (yield from scanner.match(BEFORE_BRACKET)):
            yield from read_value(scanner, self._write, depth)
        else:
            yield from self._text(regex.compile(f"(?:{regex.escape(self._tags.padding)})?{close}"), types)
            return
        yield from scanner.expect(regex.compile(rf"\s*{close}"))

    def _text(self, close: Pattern, types: set[str]) -> Reading[None]:
        """It is written as it comes, once it can only be a string."""
        held: str | None = ""

        def add(text: str) -> None:
            nonlocal held
            if held is not None:
                held = text = held + text
                if types != {"string"} and (types != {"string", "null"} or len(held) <= len("null")):
                    return
                self._write('"')
                held = None
            escaping(self._write)(text)

        if not (yield from self._scanner.until(close, add)):
            raise Malformed
        self._write('"' if held is None else _typed(held, types))


def _typed(text: str, types: set[str]) -> str:
    """As JSON: the value that `text` spells if that has one of these types, or if they include no string."""
    scanner, parts = Scanner(), list[str]()
    scanner.text, scanner.has_ended = f"{text} ", True
    with suppress(Malformed):
        next(read_value(scanner, parts.append), None)
        kind = TYPE_NAMES[type(json.loads(spelled := "".join(parts)))]
        fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
        if not scanner.unread.strip() and (fits or "string" not in types):
            return spelled
    empty = [EMPTY_VALUES[kind] for kind in sorted(types & EMPTY_VALUES.keys())]
    return empty[0] if empty and not text.strip() and "string" not in types else dump(text)
