"""Reads tool calls in one `CallMarkup`, and gives out their arguments as JSON while they come."""

import json
from collections.abc import Mapping
from typing import Any

import regex

from warmchat.output.formats.markup import CallMarkup, Tags, pattern_of
from warmchat.output.formats.schema_view import SchemaView
from warmchat.output.parsers import literals
from warmchat.output.parsers.interface import call_id, whole_call
from warmchat.output.parsers.scanner import Malformed, Match, Reading, Scanner
from warmchat.output.parsers.tag_arguments import TagArguments
from warmchat.protocol.messages import Call, CallPiece

NAME_KEYS, ARGUMENT_KEYS = ("name", "tool_name"), ("arguments", "parameters", "args")
NOT_SPACE = regex.compile(r"\s*\S")
SURPLUS_BRACE = regex.compile(r"\}")  # small models often miscount them after a call's arguments

Schemas = Mapping[str, Any]  # of each tool's arguments, by its name


def opening_pattern(markup: CallMarkup, schemas: Schemas) -> str:
    """For the text up to the first call's arguments. A bare call must name a tool, or it may be any other JSON."""
    if markup.head_pattern:
        return markup.head_pattern
    head = _head_pattern(markup)
    if not markup.trigger:
        names = "|".join(map(regex.escape, schemas))
        head = rf'(?=\{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?:{names})")'
    return rf"{pattern_of(markup.before)}\s*{head}" if markup.before else head


def _head_pattern(markup: CallMarkup) -> str:
    if markup.arguments != "object":
        return pattern_of(markup.head)
    return pattern_of(markup.head.partition('{"')[0]) + r"\s*(?=\{)"


class CallList:
    """A reply's calls so far. A call's closing brace is given out last, so one that is dropped is never valid JSON."""

    def __init__(self, id_source: str) -> None:
        self.finished: list[Call] = []
        self.pieces: list[CallPiece] = []  # that have not been taken yet
        self._id_source, self._count = id_source, 0
        self._current = CallPiece(id="", name="", arguments="")

    def begin(self, name: str) -> None:
        self._count += 1
        self._current = CallPiece(id=call_id(f"{self._id_source} {self._count}"), name=name, arguments="")
        self.write("{")

    def write(self, text: str) -> None:
        current = self._current
        current["arguments"] += text
        if self.pieces and self.pieces[-1]["id"] == current["id"]:
            self.pieces[-1]["arguments"] += text
        elif text:
            self.pieces.append(CallPiece(id=current["id"], name=current["name"], arguments=text))

    def end(self) -> None:
        self.write("}")
        self.finished.append(whole_call(self._current))


class CallReader:
    def __init__(
        self, scanner: Scanner, markup: CallMarkup, schemas: Schemas, calls: CallList, *, may_be_followed: bool = False
    ) -> None:
        """A bare call is the whole reply, unless it `may_be_followed`."""
        self._is_whole_reply = not (markup.trigger or markup.after or may_be_followed)
        self._scanner, self._markup, self._schemas, self._calls = scanner, markup, schemas, calls
        self.unfinished_from = scanner.position  # where the text begins that belongs to no finished call

    def read(self, opening: Match) -> Reading[None]:
        """Read on from a match of `opening_pattern`, through the last call that belongs with it."""
        markup, scanner = self._markup, self._scanner
        self.unfinished_from = opening.start()
        yield from self._call(opening)
        if markup.after:
            next_head = regex.compile(rf"\s*{pattern_of(markup.between)}\s*{_head_pattern(markup)}")
            while head := (yield from scanner.match(next_head)):
                yield from self._call(head)
            after = regex.compile(r"\s*" + pattern_of(markup.after))
            if not (yield from scanner.match(after)) and any(map(scanner.is_cut_short, (next_head, after))):
                scanner.position = len(scanner.text)

    def _call(self, head: Match) -> Reading[None]:
        markup, scanner, calls = self._markup, self._scanner, self._calls
        if markup.arguments == "object":
            yield from self._named_object()
        else:
            calls.begin(head["name"])
            yield from self._arguments(head["name"])
        closing = markup.tail.partition("}")[2] if markup.arguments == "object" else markup.tail
        if markup.arguments == "object" and (closing.strip() or not (markup.trigger or markup.after)):
            yield from scanner.match(SURPLUS_BRACE)
        tail = regex.compile(r"\s*" + pattern_of(closing) if closing.strip() else "")
        # A reply may end in place of the tail, which can be an end token.
        if not (yield from scanner.match(tail)):
            if not (scanner.is_complete and scanner.is_cut_short(tail)):
                raise Malformed
            scanner.position = len(scanner.text)
        if self._is_whole_reply and (yield from scanner.match(NOT_SPACE)):
            raise Malformed
        calls.end()
        self.unfinished_from = scanner.position

    def _arguments(self, name: str) -> Reading[None]:
        style, scanner, write = self._markup.arguments, self._scanner, self._calls.write
        if isinstance(style, Tags):
            schema = self._schemas.get(name)
            yield from TagArguments(scanner, style, write).read(SchemaView(schema, schema))
        elif style == "json":
            yield from scanner.expect(literals.OPEN_OBJECT)
            yield from literals.read_members(scanner, write)
            yield from scanner.expect(literals.CLOSE_OBJECT)
        else:
            yield from literals.read_members(scanner, write)

    def _named_object(self) -> Reading[None]:
        """The arguments are given out as they come if they follow the name, and are an object."""
        scanner, calls, others = self._scanner, self._calls, dict[str, Any]()
        has_name = has_arguments = False
        yield from scanner.expect(literals.OPEN_OBJECT)
        while (yield from literals.has_item(scanner, len(others))):
            key = yield from literals.read_key(scanner)
            is_due = key in ARGUMENT_KEYS and has_name and not has_arguments
            if is_due and (yield from scanner.match(literals.OPEN_OBJECT)):
                yield from literals.read_members(scanner, calls.write)
                yield from scanner.expect(literals.CLOSE_OBJECT)
                has_arguments = True
                continue
            parts: list[str] = []
            yield from literals.read_value(scanner, parts.append)
            others[key] = json.loads("".join(parts))
            if key in NAME_KEYS and not has_name and isinstance(others[key], str):
                calls.begin(others[key])
                has_name = True
        yield from scanner.expect(literals.CLOSE_OBJECT)
        if not has_name:
            raise Malformed
        if not has_arguments:
            calls.write(members_of(next(filter(None, map(others.get, ARGUMENT_KEYS)), {})))


def members_of(arguments: Any) -> str:
    """The JSON between an object's braces. The object may itself be given as JSON. Raises `Malformed`."""
    try:
        text = literals.dump(json.loads(arguments) if isinstance(arguments, str) else arguments)
    except (ValueError, RecursionError):
        raise Malformed from None
    if not text.startswith("{"):
        raise Malformed
    return text[1:-1]
