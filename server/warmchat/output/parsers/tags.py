"""Parses a reply that marks its reasoning with `<think>` and its calls with `<tool_call>`."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any, Literal

from warmchat.output.parsers.markup import CALL, END_CALL, END_THINK, TAGS, THINK, Delta, Trimmer, new_call
from warmchat.output.stops import first_overhang
from warmchat.protocol.messages import Call
from warmchat.protocol.tools import Tool

# Where calls are looked for. With "bare", a reply may also be nothing but their JSON, as Llama 3 and Mistral write it.
CallPosition = Literal["nowhere", "only", "first", "anywhere", "bare"]
StartState = Literal["undecided", "reasoning", "content"]  # what the reply's first text is
BARE_STARTS = ('{"name":', '[{"name":')
BARE_NAME = re.compile(r'[\s\[{]*"name"\s*:\s*"([^"]*)"')
STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
ELEMENT = "<function="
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
        self._where = calls
        self._held = self._text = self._reasoning = ""
        self._thought, self._speech = Trimmer(), Trimmer(leading=False)
        # A state takes what it can from `_held`, and says whether another state should have a go.
        self._state: Callable[[], bool] = {"undecided": self._begin, "reasoning": self._think}.get(start, self._speak)

    def push(self, text: str) -> Delta:
        self._held += text
        while self._state():
            pass
        piece, self._text, self._reasoning = Delta(self._text, self._reasoning), "", ""
        return piece

    def finish(self, *, is_complete: bool) -> Delta:
        held, self._held = self._held, ""
        if self._state == self._think:
            return Delta(reasoning=self._thought.push(held))
        if self._state == self._call:
            return Delta(self._speech.held + CALL + held) if is_complete and not self._take(held) else Delta()
        if self._state == self._hold_bare and is_complete and self._take(held, known_only=True):
            return Delta()
        if not is_complete and self._begins_call(held.lstrip()):
            return Delta()
        return Delta(self._speech.held + held if held or not self.calls else "")

    def _begins_call(self, held: str) -> bool:
        if self._state == self._hold_bare:
            return BARE_NAME.match(held) is not None
        is_expected = self._where in ("only", "first") or bool(self.calls)
        return self._where != "nowhere" and CALL.startswith(held) and len(held) > (not is_expected)

    def _begin(self) -> bool:
        if (rest := self._held.lstrip()).startswith(THINK):
            return self._enter(self._think, rest[len(THINK) :])
        return not THINK.startswith(rest) and self._enter(self._choose, self._held)

    def _think(self) -> bool:
        thought, found, rest = self._split(END_THINK)
        self._reasoning += self._thought.push(thought)
        return found and self._enter(self._skip_space, rest)

    def _skip_space(self) -> bool:
        self._held = self._held.lstrip()
        return bool(self._held) and self._enter(self._choose, self._held)

    def _choose(self) -> bool:
        """The content begins here, unless it turns out to be a call."""
        rest = self._held.lstrip()
        if self._where == "first":
            if rest.startswith(CALL):
                self._where = "anywhere"
            elif CALL.startswith(rest):
                return False
        elif self._where == "bare" and not self.calls:
            packed = "".join(rest[:64].split())
            if packed.startswith(BARE_STARTS):
                return self._enter(self._hold_bare, self._held)
            if len(rest) < 64 and any(start.startswith(packed) for start in BARE_STARTS):
                return False
        return self._enter(self._speak, self._held)

    def _speak(self) -> bool:
        if self._where in ("nowhere", "first"):
            self._text, self._held = self._text + self._held, ""
            return False
        text, found, rest = self._split(CALL)
        self._text += self._speech.push(text)
        return found and self._enter(self._call, rest)

    def _call(self) -> bool:
        """A call that the model has written wrongly is no call, and its text is not lost."""
        body = self._held.lstrip()
        is_wrong = not (body.startswith(("{", "[", ELEMENT)) or ELEMENT.startswith(body))
        for end in () if is_wrong else re.finditer(END_CALL, self._held):
            if self._take(before := self._held[: end.start()]):
                self._speech.held = ""
                return self._enter(self._speak, self._held[end.end() :])
            if is_wrong := body.startswith(ELEMENT) or '"' not in STRING.sub("", before):  # or the tag is in a string
                break
        if is_wrong:
            self._text += self._speech.push(CALL)
        return is_wrong and self._enter(self._speak, self._held)

    def _hold_bare(self) -> bool:
        name = BARE_NAME.match(self._held)
        return name is not None and name[1] not in self._schemas and self._enter(self._speak, self._held)

    def _enter(self, state: Callable[[], bool], held: str) -> bool:
        self._state, self._held = state, held
        return True

    def _split(self, tag: str) -> tuple[str, bool, str]:
        """What is held, around `tag`. Without one, what may be its beginning stays held."""
        before, found, after = self._held.partition(tag)
        if not found:
            cut = first_overhang(before, tag)
            before, self._held = before[:cut], before[cut:]
        return before, bool(found), after

    def _take(self, body: str, *, known_only: bool = False) -> bool:
        try:
            written = self._from_elements(*match.groups()) if (match := FUNCTION.fullmatch(body)) else json.loads(body)
            calls = [new_call(each) for each in (written if isinstance(written, list) else [written])]
        except (ValueError, RecursionError):
            return False
        if known_only and not all(call["function"]["name"] in self._schemas for call in calls):
            return False
        self.calls += calls
        return bool(calls)

    def _from_elements(self, name: str, body: str) -> dict[str, Any]:
        """Qwen's newer form, in which only the schema tells a string from a number."""
        properties, arguments = self._schemas.get(name, {}).get("properties"), dict(PARAMETER.findall(body))
        for key, value in arguments.items():
            schema = properties.get(key) if isinstance(properties, dict) else None
            if not (isinstance(schema, dict) and schema.get("type") == "string"):
                with suppress(ValueError):
                    arguments[key] = json.loads(value)
        return {"name": name, "arguments": arguments}
