"""The tags that mark reasoning and tool calls, and the interface of a reply parser."""

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from warmchat.protocol.codecs import whole_characters
from warmchat.protocol.messages import Call

THINK, END_THINK, CALL, END_CALL = TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
ID_LENGTH = 9  # Mistral's templates insist on this many letters and digits


class Delta(NamedTuple):
    text: str = ""
    reasoning: str = ""


class Parser(Protocol):
    """Splits a reply's text into content, reasoning and calls. The result does not depend on how it is chunked."""

    calls: list[Call]
    special_tokens: Collection[str]  # the special tokens that it needs to be given as text

    def push(self, text: str) -> Delta: ...

    def finish(self, *, is_complete: bool) -> Delta:
        """Release the buffered text. Unless the reply `is_complete`, an unfinished call is dropped."""


class Trimmer:
    """Drops the whitespace around a streamed text."""

    def __init__(self, *, leading: bool = True) -> None:
        self._skipping, self.trailing = leading, ""

    def push(self, text: str) -> str:
        text = text.lstrip() if self._skipping else self.trailing + text
        if text:
            self._skipping = False
        self.trailing = text[len(text.rstrip()) :]
        return text.rstrip()


def new_call(function: Any) -> Call:
    """Make a call from the `{name, arguments}` that a model wrote. Raises ValueError for anything else."""
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("a call has a name")
    arguments = function.get("arguments", function.get("parameters")) or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments are an object")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return {
        "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH)),
        "type": "function",
        "function": {"name": whole_characters(name), "arguments": whole_characters(text)},
    }


def call_parts(name: str) -> tuple[str, str]:
    """The text between a call's opening tag and its arguments, and the text after the arguments."""
    return f'\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ', f"}}\n{END_CALL}"


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends with an opening `<think>` tag."""
    return re.search(rf"{THINK}\s*$", prompt[-32:]) is not None
