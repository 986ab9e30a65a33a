"""Parses a reply in any `ReplyFormat`."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import regex

from warmchat.output.formats.markup import CallMarkup, ReplyFormat, pattern_of
from warmchat.output.parsers.calls import CallList, CallReader, Schemas, opening_pattern
from warmchat.output.parsers.interface import Delta, OpenReasoning, Trimmer
from warmchat.output.parsers.scanner import Malformed, Match, Pattern, Reading, Scanner
from warmchat.protocol.messages import Call
from warmchat.protocol.tools import Tool

# Where a reply may have calls:
#   "nowhere"   their markup is ordinary text
#   "only"      the reply is nothing but calls
#   "first"     the reply is calls if it starts with one, and otherwise JSON, in which their markup is text
#   "anywhere"  calls may be mixed with text
#   "leniently" as "anywhere", and also in the format's `other_calls`, which no grammar knows
CallPosition = Literal["nowhere", "only", "first", "anywhere", "leniently"]
StartState = Literal["undecided", "reasoning", "content"]  # what the reply's first text is

SPACE, NOT_SPACE = regex.compile(r"\s*(?=\S)"), regex.compile(r"\s*\S")


def _either(alternatives: dict[str, str], lead: str = "") -> Pattern:
    groups = "|".join(f"(?P<{name}>{pattern})" for name, pattern in alternatives.items() if pattern)
    return regex.compile(f"{lead}(?:{groups or '(?!)'})")


@dataclass(frozen=True)
class Markers:
    """What to look for in each part of a reply. A match has the group `reasoning`, `silent`, `close` or a call's."""

    format: ReplyFormat
    schemas: Schemas
    position: CallPosition

    @cached_property
    def markups(self) -> dict[str, CallMarkup]:
        others = self.format.other_calls if self.position == "leniently" else ()
        markups = () if self.position == "nowhere" else (self.format.calls, *others)
        return {f"call_{index}": markup for index, markup in enumerate(markups)}

    def markup_of(self, opening: Match) -> CallMarkup:
        return next(markup for name, markup in self.markups.items() if opening.groupdict().get(name) is not None)

    @cached_property
    def reasoning(self) -> Pattern:
        return regex.compile(r"\s*" + pattern_of(self.format.reasoning[0]))

    @cached_property
    def in_reasoning(self) -> Pattern:
        calls = self._calls(with_bare=False) if self.position in ("anywhere", "leniently") else {}
        return _either({"close": pattern_of(self.format.reasoning[1]), **calls})

    @cached_property
    def before_content(self) -> Pattern:
        return _either(self._framing() | self._calls(with_bare=True), lead=r"\s*")

    @cached_property
    def in_content(self) -> Pattern:
        return _either(self._framing() | ({} if self.position == "first" else self._calls(with_bare=False)))

    @cached_property
    def call(self) -> Pattern:
        return _either(self._calls(with_bare=False), lead=r"\s*")

    @cached_property
    def any_call(self) -> Pattern:
        return _either(self._calls(with_bare=True), lead=r"\s*")

    @cached_property
    def stray_tail(self) -> Pattern:
        """A call's closing tag, which a model may write although it has left out the opening one."""
        tail = pattern_of(self.format.calls.tail.removeprefix("}"))
        return regex.compile(rf"\s*{tail}" if tail else "")

    def _calls(self, *, with_bare: bool) -> dict[str, str]:
        wanted = {name: markup for name, markup in self.markups.items() if markup.trigger or with_bare}
        return {name: opening_pattern(markup, self.schemas) for name, markup in wanted.items()}

    def _framing(self) -> dict[str, str]:
        format = self.format
        markups = filter(None, (*format.content, format.after_reasoning, *format.silent))
        silent = (pattern_of(each) + ("\n" if each.endswith("\n") else "") for each in markups)
        reasoning = pattern_of(format.reasoning[0]) if format.content[0] else ""
        return {"reasoning": reasoning, "silent": "|".join(silent)}


class ReplyParser:
    def __init__(
        self,
        format: ReplyFormat,
        tools: Sequence[Tool] = (),
        position: CallPosition = "nowhere",
        start: StartState = "undecided",
        id_source: str = "",
    ) -> None:
        self._arguments = format, tools, position, start, id_source
        self.special_tokens: Container[str] = format.text
        self._markers = Markers(format, {tool.function.name: tool.function.parameters for tool in tools}, position)
        self._scanner, self._id_source = Scanner(), id_source
        self._calls = CallList(id_source)
        self.calls: list[Call] = self._calls.finished
        self._text = self._reasoning = ""
        self._has_text = self._is_reasoning = False
        self._reasoning_blocks = 0
        self._reasoning_trimmer, self._content_trimmer = Trimmer(), Trimmer(leading=False)
        self._reading = self._read(start)
        next(self._reading)

    @property
    def open_reasoning(self) -> OpenReasoning | None:
        if not self._is_reasoning:
            return None
        format, is_first = self._markers.format, self._reasoning_blocks == 1
        # Where reasoning can begin again, open the content too, unless the model is to have its chance to call.
        opens_content = self._markers.position == "nowhere" or not is_first
        closing = format.reasoning_end + (format.content[0] if opens_content else "")
        return OpenReasoning(closing, is_first, not self._scanner.unread)

    def __deepcopy__(self, memo: Any) -> "ReplyParser":
        """A generator cannot be copied, so the copy reads the same text."""
        copy = ReplyParser(*self._arguments)
        copy.push(self._scanner.text)
        return copy

    def push(self, text: str) -> Delta:
        self._scanner.text += text
        next(self._reading, None)
        delta = Delta(self._text, self._reasoning, self._calls.pieces)
        self._text, self._reasoning, self._calls.pieces = "", "", []
        return delta

    def finish(self, *, is_complete: bool) -> Delta:
        self._scanner.has_ended, self._scanner.is_complete = True, is_complete
        return self.push("")

    def _read(self, start: StartState) -> Reading[None]:
        scanner, markers = self._scanner, self._markers
        if start == "reasoning" or (start == "undecided" and (yield from scanner.match(markers.reasoning))):
            yield from self._read_reasoning()
        while not self._has_text and (found := (yield from scanner.match(markers.before_content))):
            yield from self._follow(found)
        if not (self._has_text or scanner.is_complete) and self._is_cut_off_before_a_call():
            return
        while found := (yield from scanner.until(markers.in_content, self._write_text)):
            yield from self._follow(found)
        self._write_last_text()

    def _is_cut_off_before_a_call(self) -> bool:
        return self._markers.position == "first" and self._scanner.is_cut_short(self._markers.call)

    def _follow(self, marker: Match) -> Reading[None]:
        found = marker.groupdict()
        if found.get("reasoning"):
            yield from self._read_reasoning()
        elif found.get("silent"):
            return
        elif (markup := self._markers.markup_of(marker)).trigger or markup is self._markers.format.calls:
            yield from self._read_calls(marker)
        else:
            yield from self._read_unasked_calls(marker)

    def _read_unasked_calls(self, opening: Match) -> Reading[None]:
        """Bare JSON, where the format has markup. It is often only text, so none of it is streamed as a call."""
        scanner = self._scanner
        if (yield from self._read_last_calls(opening, self._markers.any_call)):
            return
        is_cut_off = scanner.has_ended and not scanner.is_complete
        scanner.position, self._has_text = len(scanner.text) if is_cut_off else opening.start(), True

    def _read_reasoning(self) -> Reading[None]:
        scanner = self._scanner
        self._reasoning_blocks += 1
        while found := (yield from self._read_thought()):
            if found["close"]:
                yield from scanner.match(SPACE)
                scanner.position = scanner.position if scanner.unread.strip() else len(scanner.text)
                return
            if (yield from self._read_last_calls(found, self._markers.call)):
                return
            scanner.position = found.end()
            self._write_reasoning(found[0])
        self._write_reasoning(scanner.unread)
        scanner.position = len(scanner.text)

    def _read_thought(self) -> Reading[Match | None]:
        """Read up to the block's end, or to a call inside it."""
        self._is_reasoning = True
        found = yield from self._scanner.until(self._markers.in_reasoning, self._write_reasoning)
        self._is_reasoning = False
        return found

    def _read_last_calls(self, opening: Match | None, next_opening: Pattern) -> Reading[bool]:
        """For calls that count only if the reply ends with them. Otherwise the model was quoting."""
        scanner, markers, calls = self._scanner, self._markers, CallList(f"{self._id_source} at the end")
        with suppress(Malformed):
            while opening:
                reader = CallReader(scanner, markers.markup_of(opening), markers.schemas, calls, may_be_followed=True)
                yield from reader.read(opening)
                yield from scanner.match(markers.stray_tail)
                opening = yield from scanner.match(next_opening)
            if not (yield from scanner.match(NOT_SPACE)) and scanner.is_complete:
                self.calls += calls.finished
                self._calls.pieces += calls.pieces
                return True
        return False

    def _read_calls(self, opening: Match) -> Reading[None]:
        """A malformed call becomes content, so that its text is not lost. One that is cut off is dropped."""
        scanner, markers, count = self._scanner, self._markers, len(self.calls)
        reader = CallReader(scanner, markers.markup_of(opening), markers.schemas, self._calls)
        is_malformed = False
        try:
            yield from reader.read(opening)
        except Malformed:
            is_malformed = True
        is_cut_off = is_malformed and scanner.has_ended and not scanner.is_complete
        if len(self.calls) > count or is_cut_off:
            self._content_trimmer.trailing = ""
        if is_cut_off:
            scanner.position = len(scanner.text)
        elif is_malformed:
            self._write_text(scanner.text[reader.unfinished_from : scanner.position])

    def _write_last_text(self) -> None:
        scanner, rest = self._scanner, self._scanner.unread
        is_call_expected = self._markers.position in ("only", "first") or bool(self.calls)
        if rest and not scanner.is_complete and (len(rest) > 1 or is_call_expected):  # a lone "<" is more likely text
            return
        if rest or not self.calls:  # whitespace after the last call is not content
            self._text += self._content_trimmer.trailing + rest

    def _write_text(self, text: str) -> None:
        self._has_text = True
        is_last = self._markers.position in ("nowhere", "first") and not self.calls  # no call can follow its spaces
        self._text += text if is_last else self._content_trimmer.push(text)

    def _write_reasoning(self, text: str) -> None:
        self._reasoning += self._reasoning_trimmer.push(text)
