"""Parses a reply with transformers' response parser, for a tokenizer that has a `response_template`."""

import re
from collections.abc import Collection
from typing import Any

from warmchat.output.parsers.markup import Delta, Trimmer, new_call
from warmchat.protocol.messages import Call

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class TransformersParser:
    def __init__(self, parser: Any, specials: Collection[str], *, may_call: bool) -> None:
        self.calls: list[Call] = []
        self.special_tokens = specials
        self._parser, self._may_call = parser, may_call
        self._specials = re.compile("|".join(map(re.escape, specials)) or "(?!)")
        self._reasoning_trimmer, self._content_trimmer = Trimmer(), Trimmer()
        self._call_text = ""  # of the call being written

    def push(self, text: str) -> Delta:
        if self._parser is None:
            return Delta(self._content_trimmer.push(self._specials.sub("", text)))
        try:
            return self._to_delta(self._parser.feed(text))
        except (ValueError, LookupError, TypeError, RecursionError):
            # A malformed call leaves transformers' parser stuck. Send its text, and all that follows, as content.
            call_text, self._parser, self._call_text = self._call_text, None, ""
            return self.push(call_text)

    def finish(self, *, is_complete: bool) -> Delta:
        if self._parser is None or (self._call_text and not is_complete):
            return Delta()
        try:
            return self._to_delta(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError, RecursionError):
            return Delta(self._content_trimmer.push(self._specials.sub("", self._call_text)))

    def _to_delta(self, events: list[dict[str, Any]]) -> Delta:
        text = reasoning = ""
        for event in events:
            chunk = self._specials.sub("", event.get("text", ""))
            if event["field"] in REASONING_FIELDS:
                reasoning += self._reasoning_trimmer.push(chunk)
            elif event["field"] != "tool_calls" or not self._may_call:
                text += self._content_trimmer.push(chunk)
            elif event["type"] == "region_close":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                self.calls += [new_call(_function(value)) for value in values]
                self._call_text = ""
            else:
                self._call_text += chunk
        return Delta(text, reasoning)


def _function(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else call
