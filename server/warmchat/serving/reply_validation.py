"""Checks a finished reply against the schemas of its request."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmchat.constraints.validation import violation
from warmchat.protocol.messages import Call
from warmchat.protocol.options import Options


@dataclass(frozen=True, slots=True)
class ReplyValidator:
    options: Options
    opening: str  # the client's text that the reply continues

    def find_error(self, text: str, calls: Sequence[Call]) -> str | None:
        """Why a reply that stopped by itself is invalid, or None. It can be slow, so call it on a worker thread."""
        options = self.options
        for call in calls:
            if error := self._call_error(call):
                return error
        if calls:
            return None
        if options.must_call:
            return "the call could not be read"
        if options.json_schema is not None and (error := violation(self.opening + text, options.json_schema)):
            return f"the reply was finished, but {error}"
        return None

    def _call_error(self, call: Call) -> str | None:
        functions = {tool.function.name: tool.function for tool in self.options.tools or ()}
        function = functions.get(call["function"]["name"])
        if function is None or not function.parameters:
            return None
        is_enforced = self.options.must_call or function.strict
        if is_enforced and (error := violation(call["function"]["arguments"], function.parameters)):
            return f"the call of {function.name} was made, but {error}"
        return None
