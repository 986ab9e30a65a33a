"""Parses a reply that marks its reasoning with `<think>` and its calls with `<tool_call>`."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Literal

from warmchat.output.parsers.markup import CALL, END_CALL, END_THINK, TAGS, THINK, Delta, Trimmer, new_call
from warmchat.output.stops import partial_match_start
from warmchat.protocol.messages import Call
from warmchat.protocol.tools import Tool

# Where a reply may have calls:
#   "nowhere"   call tags are ordinary text
#   "only"      the reply is nothing but calls
#   "first"     the reply is calls if it starts with one, and otherwise JSON, in which a tag is text
#   "anywhere"  calls may be mixed with text
#   "bare"      as "anywhere", or the whole reply is the calls' JSON without tags, as Llama 3 and Mistral write it
CallPosition = Literal["nowhere", "only", "first", "anywhere", "bare"]
StartState = Literal["undecided", "reasoning", "content"]  # what the reply's first text is
BARE_STARTS = ('{"name":', '[{"name":')
BARE_NAME = re.compile(r'[\s\[{]*"name"\s*:\s*"([^"]*)"')
STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
XML_CALL = "<function="
FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


class TagParser:
    special_tokens: Collection[str] = TAGS

    def __init__(
        self,
        tools: Sequence[Tool] = (),
        calls: CallPosition = "nowhere",
        start: StartState = "undecided",
    ) -> None:
        self.calls: list[Call] = []
        self._schemas = {tool.function.name: tool.function.parameters or {} for tool in tools}
        self._position = calls
        self._buffer = self._text = self._reasoning = ""
        self._reasoning_trimmer, self._content_trimmer = Trimmer(), Trimmer(leading=False)
        # Each state consumes what it can from `_buffer`, and returns True if it has moved to another state.
        self._state: Callable[[], bool] = {"undecided": self._in_start, "reasoning": self._in_reasoning}.get(
            start, self._in_content
        )

    def push(self, text: str) -> Delta:
        self._buffer += text
        while self._state():
            pass
        piece, self._text, self._reasoning = Delta(self._text, self._reasoning), "", ""
        return piece

    def finish(self, *, is_complete: bool) -> Delta:
        buffer, self._buffer = self._buffer, ""
        if self._state == self._in_reasoning:
            return Delta(reasoning=self._reasoning_trimmer.push(buffer))
        if self._state == self._in_call:
            if is_complete and not self._parse_calls(buffer):  # a malformed call becomes content
                return Delta(self._content_trimmer.trailing + CALL + buffer)
            return Delta()
        if self._state == self._in_bare_call and is_complete and self._parse_calls(buffer, known_only=True):
            return Delta()
        if not is_complete and self._begins_call(buffer.lstrip()):
            return Delta()
        if self.calls and not buffer:
            return Delta()  # whitespace after the last call is not content
        return Delta(self._content_trimmer.trailing + buffer)

    def _begins_call(self, buffer: str) -> bool:
        """Whether the text that was cut off is the start of a call, and so should be dropped."""
        if self._state == self._in_bare_call:
            return BARE_NAME.match(buffer) is not None
        is_expected = self._position in ("only", "first") or bool(self.calls)
        min_length = 1 if is_expected else 2  # otherwise a lone "<" is more likely text
        return self._position != "nowhere" and CALL.startswith(buffer) and len(buffer) >= min_length

    def _in_start(self) -> bool:
        if (rest := self._buffer.lstrip()).startswith(THINK):
            return self._enter(self._in_reasoning, rest[len(THINK) :])
        if THINK.startswith(rest):
            return False
        return self._enter(self._before_content, self._buffer)

    def _in_reasoning(self) -> bool:
        reasoning, found, rest = self._split(END_THINK)
        self._reasoning += self._reasoning_trimmer.push(reasoning)
        if not found:
            return False
        return self._enter(self._after_reasoning, rest)

    def _after_reasoning(self) -> bool:
        self._buffer = self._buffer.lstrip()
        if not self._buffer:
            return False
        return self._enter(self._before_content, self._buffer)

    def _before_content(self) -> bool:
        """The content begins here, unless it turns out to be a call."""
        rest = self._buffer.lstrip()
        if self._position == "first":
            if rest.startswith(CALL):
                self._position = "anywhere"
            elif CALL.startswith(rest):
                return False
        elif self._position == "bare" and not self.calls:
            compact = "".join(rest[:64].split())
            if compact.startswith(BARE_STARTS):
                return self._enter(self._in_bare_call, self._buffer)
            if len(rest) < 64 and any(start.startswith(compact) for start in BARE_STARTS):
                return False
        return self._enter(self._in_content, self._buffer)

    def _in_content(self) -> bool:
        if self._position in ("nowhere", "first"):
            self._text, self._buffer = self._text + self._buffer, ""
            return False
        text, found, rest = self._split(CALL)
        self._text += self._content_trimmer.push(text)
        if not found:
            return False
        return self._enter(self._in_call, rest)

    def _in_call(self) -> bool:
        """Parse a call up to its closing tag. A malformed call becomes content, so that its text is not lost."""
        body = self._buffer.lstrip()
        if not (body.startswith(("{", "[", XML_CALL)) or XML_CALL.startswith(body)):
            return self._treat_call_as_content()
        for end in re.finditer(END_CALL, self._buffer):
            before = self._buffer[: end.start()]
            if self._parse_calls(before):
                self._content_trimmer.trailing = ""
                return self._enter(self._in_content, self._buffer[end.end() :])
            is_inside_string = not body.startswith(XML_CALL) and '"' in STRING.sub("", before)
            if not is_inside_string:
                return self._treat_call_as_content()
        return False

    def _treat_call_as_content(self) -> bool:
        self._text += self._content_trimmer.push(CALL)
        return self._enter(self._in_content, self._buffer)

    def _in_bare_call(self) -> bool:
        """Buffer what looks like a call without tags until the reply ends, unless it names an unknown tool."""
        name = BARE_NAME.match(self._buffer)
        if name is None or name[1] in self._schemas:
            return False
        return self._enter(self._in_content, self._buffer)

    def _enter(self, state: Callable[[], bool], buffer: str) -> bool:
        self._state, self._buffer = state, buffer
        return True

    def _split(self, tag: str) -> tuple[str, bool, str]:
        """Partition the buffer at `tag`. If the tag is absent, a suffix that may begin it stays buffered."""
        before, found, after = self._buffer.partition(tag)
        if not found:
            cut = partial_match_start(before, tag)
            before, self._buffer = before[:cut], before[cut:]
        return before, bool(found), after

    def _parse_calls(self, body: str, *, known_only: bool = False) -> bool:
        """Add the calls written in `body`, and return whether there were any."""
        try:
            written = self._from_xml(*match.groups()) if (match := FUNCTION.fullmatch(body)) else json.loads(body)
            calls = [new_call(each) for each in (written if isinstance(written, list) else [written])]
        except (ValueError, RecursionError):
            return False
        if known_only and not all(call["function"]["name"] in self._schemas for call in calls):
            return False
        self.calls += calls
        return bool(calls)

    def _from_xml(self, name: str, body: str) -> dict[str, Any]:
        """Parse Qwen's XML form of a call, in which only the schema tells a string from a number."""
        properties, arguments = self._schemas.get(name, {}).get("properties"), dict(PARAMETER.findall(body))
        for key, value in arguments.items():
            schema = properties.get(key) if isinstance(properties, dict) else None
            if not (isinstance(schema, dict) and schema.get("type") == "string"):
                with suppress(ValueError):
                    arguments[key] = json.loads(value)
        return {"name": name, "arguments": arguments}
