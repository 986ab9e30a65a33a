"""Messages in the form that chat templates take."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from warmchat.prompt.tokenizer import CLOSE, OPEN
from warmchat.protocol.codecs import cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of

DEEPEST_ARGUMENTS = 32
IMAGE = f"{OPEN}image{CLOSE}"  # holds an image's place in a message's text; typed, it would be escaped

Turns = list[dict[str, Any]]
Escape = Callable[..., Any]


def content_of(message: Message, escape: Escape, image: str) -> str:
    if isinstance(content := message["content"], str):
        return str(escape(content))
    runs = itertools.groupby(content, lambda part: part["type"])
    return "".join(
        escape(text_of({"content": list(parts)})) if kind == "text" else image * len(list(parts))
        for kind, parts in runs
    )


def in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    parts: list[dict[str, str]] = []
    for index, text in enumerate(turn["content"].split(IMAGE)):
        parts += [{"type": "image"}] * bool(index) + [{"type": "text", "text": text}] * bool(text)
    return turn | {"content": parts or [{"type": "text", "text": ""}]}


def for_template(message: Message) -> dict[str, Any]:
    """All but its content."""
    turn: dict[str, Any] = {"role": message["role"]}
    if "reasoning" in message:
        turn["reasoning_content"] = message["reasoning"]
    if name := message.get("name"):  # only OpenAI's requests have one
        turn["name"] = name
    if "tool_call_id" in message:
        turn["tool_call_id"] = message["tool_call_id"]
    for call in message.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(ValueError, RecursionError, Refusal):  # templates expect an object
            function = cleaned(function | {"arguments": json.loads(call["function"]["arguments"])}, DEEPEST_ARGUMENTS)
        turn.setdefault("tool_calls", []).append({**call, "function": function})
    return turn


def alternating(turns: Turns, *, keep_system: bool) -> Turns:
    """For templates that insist on user and assistant in turn, which an empty reply would break for good."""
    merged: Turns = []
    for turn in turns:
        role = "user" if turn["role"] == "system" and not keep_system else turn["role"]
        if role == "assistant" and (not merged or merged[-1]["role"] == "system"):
            merged.append({"role": "user", "content": ""})
        if merged and merged[-1]["role"] == role != "tool":
            merged[-1] = {**turn, "role": role, "content": f"{merged[-1]['content']}\n\n{turn['content']}"}
        else:
            merged.append({**turn, "role": role})
    return merged
