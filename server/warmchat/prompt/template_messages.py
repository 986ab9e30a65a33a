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

MAX_ARGUMENT_DEPTH = 32
IMAGE = f"{OPEN}image{CLOSE}"  # marks an image in a message's text; a client cannot forge it, as OPEN is escaped

TemplateMessages = list[dict[str, Any]]
Escape = Callable[..., Any]


def content_of(message: Message, escape: Escape, image: str) -> str:
    if isinstance(content := message["content"], str):
        return str(escape(content))
    runs = itertools.groupby(content, lambda part: part["type"])
    return "".join(
        escape(text_of({"content": list(parts)})) if kind == "text" else image * len(list(parts))
        for kind, parts in runs
    )


def with_content_parts(entry: dict[str, Any]) -> dict[str, Any]:
    """Turn the content into a list of text and image parts, as image models' templates expect."""
    parts: list[dict[str, str]] = []
    for index, text in enumerate(entry["content"].split(IMAGE)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return entry | {"content": parts or [{"type": "text", "text": ""}]}


def for_template(message: Message) -> dict[str, Any]:
    """A message's fields as templates name them, except for its content."""
    entry: dict[str, Any] = {"role": message["role"]}
    if "reasoning" in message:
        entry["reasoning_content"] = message["reasoning"]
    if name := message.get("name"):  # only OpenAI's requests have one
        entry["name"] = name
    if "tool_call_id" in message:
        entry["tool_call_id"] = message["tool_call_id"]
    for call in message.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(ValueError, RecursionError, Refusal):  # templates expect an object
            function = cleaned(function | {"arguments": json.loads(call["function"]["arguments"])}, MAX_ARGUMENT_DEPTH)
        entry.setdefault("tool_calls", []).append({**call, "function": function})
    return entry


def alternating(messages: TemplateMessages, *, keep_system: bool) -> TemplateMessages:
    """Make user and assistant messages alternate, for templates that insist on it.

    Otherwise one empty reply would break the conversation for good.
    """
    merged: TemplateMessages = []
    for entry in messages:
        role = "user" if entry["role"] == "system" and not keep_system else entry["role"]
        if role == "assistant" and (not merged or merged[-1]["role"] == "system"):
            merged.append({"role": "user", "content": ""})
        if merged and merged[-1]["role"] == role and role != "tool":
            merged[-1] = {**entry, "role": role, "content": f"{merged[-1]['content']}\n\n{entry['content']}"}
        else:
            merged.append({**entry, "role": role})
    return merged
