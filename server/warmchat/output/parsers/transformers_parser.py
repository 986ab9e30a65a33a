"""Parses a reply with transformers' response parser, for an unknown format that has a `response_template`.

It gives a call only once that has ended, and cannot give a grammar, which is why known formats have a parser of ours.
"""

import re
from collections.abc import Collection, Container, Mapping
from typing import Any

from warmchat.output.parsers.calls import CallList, members_of
from warmchat.output.parsers.interface import Delta, OpenReasoning, Trimmer
from warmchat.output.parsers.scanner import Malformed
from warmchat.protocol.codecs import whole_characters
from warmchat.protocol.messages import Call

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
PARSING_ERRORS = (Malformed, ValueError, LookupError, TypeError, RecursionError)


class TransformersParser:
    def __init__(
        self,
        parser: Any,
        response_template: Mapping[str, Any],
        specials: Collection[str],
        *,
        may_call: bool,
        id_source: str = "",
    ) -> None:
        self._calls = CallList(id_source)
        self.calls: list[Call] = self._calls.finished
        self.special_tokens: Container[str] = specials
        self._parser, self._may_call = parser, may_call
        self._specials = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._reasoning_trimmer, self._content_trimmer = Trimmer(), Trimmer()
        self._call_text = ""  # of the call being written
        self._fields = response_template["fields"]
        self._reasoning_field, self._reasoning_blocks = "", 0  # the former while it is open
        for event in parser.initial_events:
            self._track_reasoning(event)

    @property
    def open_reasoning(self) -> OpenReasoning | None:
        """None also if the template gives the block's end only as a pattern."""
        close = self._fields[self._reasoning_field].get("close") if self._reasoning_field and self._parser else None
        if not close:
            return None
        return OpenReasoning(close if isinstance(close, str) else close[0], self._reasoning_blocks == 1)

    def push(self, text: str) -> Delta:
        if self._parser is None:
            return Delta(self._content_trimmer.push(self._specials.sub("", text)))
        try:
            return self._to_delta(self._parser.feed(text))
        except PARSING_ERRORS:
            # A malformed call leaves transformers' parser stuck. Send its text, and all that follows, as content.
            call_text, self._parser, self._call_text = self._call_text, None, ""
            return self.push(call_text)

    def finish(self, *, is_complete: bool) -> Delta:
        if self._parser is None or (self._call_text and not is_complete):
            return Delta()
        try:
            return self._to_delta(self._parser.finalize()[1])
        except PARSING_ERRORS:
            return Delta(self._content_trimmer.push(self._specials.sub("", self._call_text)))

    def _track_reasoning(self, event: dict[str, Any]) -> None:
        if event["field"] in REASONING_FIELDS and event["type"] == "region_open":
            self._reasoning_field, self._reasoning_blocks = event["field"], self._reasoning_blocks + 1
        elif event["type"] == "region_close":
            self._reasoning_field = ""

    def _to_delta(self, events: list[dict[str, Any]]) -> Delta:
        text = reasoning = ""
        for event in events:
            self._track_reasoning(event)
            chunk = self._specials.sub("", event.get("text", ""))
            if event["field"] in REASONING_FIELDS:
                reasoning += self._reasoning_trimmer.push(chunk)
            elif event["field"] != "tool_calls" or not self._may_call:
                text += self._content_trimmer.push(chunk)
            elif event["type"] == "region_close":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                for name, members in list(map(_name_and_members, values)):
                    self._calls.begin(name)
                    self._calls.write(members)
                    self._calls.end()
                self._call_text = ""
            else:
                self._call_text += chunk
        pieces, self._calls.pieces = self._calls.pieces, []
        return Delta(text, reasoning, pieces)


def _name_and_members(call: Any) -> tuple[str, str]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Malformed
    return whole_characters(function["name"]), members_of(function.get("arguments", function.get("parameters")) or {})
