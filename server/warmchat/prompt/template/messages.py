"""Messages in the form that chat templates take."""

import itertools
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from warmchat.prompt.tokenizer import CLOSE, OPEN
from warmchat.protocol.codecs import cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of

MAX_ARGUMENT_DEPTH = 32
FILLER = "OK."  # a reply that a template needs, and refuses if it is empty
IMAGE = f"{OPEN}image{CLOSE}"  # marks an image in a message's text; a client cannot forge it, as OPEN is escaped
OPTIONAL_FIELDS = ("reasoning", "name", "tool_call_id", "tool_calls")
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

TemplateMessages = list[dict[str, Any]]
Escape = Callable[..., Any]


def entry_for(message: Message, escape: Escape, image: str) -> dict[str, Any]:
    """A message as templates take it, with its control tokens escaped."""
    content, generated = message["content"], message["role"] == "assistant"
    if isinstance(content, str) and message.keys().isdisjoint(OPTIONAL_FIELDS):  # as most are
        return {"role": message["role"], "content": escape(content, generated=generated)}
    escape = partial(escape, generated=generated)
    return {"role": message["role"], **escape(_optional_fields(message)), "content": _content(message, escape, image)}


def _content(message: Message, escape: Escape, image: str) -> str:
    if isinstance(content := message["content"], str):
        return str(escape(content))
    runs = itertools.groupby(content, lambda part: part["type"])
    return "".join(
        escape(text_of({"content": list(parts)})) if kind == "text" else image * len(list(parts))
        for kind, parts in runs
    )


def has_image(entry: dict[str, Any]) -> bool:
    return isinstance(entry["content"], str) and IMAGE in entry["content"]


def with_content_parts(entry: dict[str, Any]) -> dict[str, Any]:
    """Turn the content into a list of text and image parts, as image models' templates expect."""
    if not isinstance(entry["content"], str):
        return entry
    parts: list[dict[str, str]] = []
    for index, text in enumerate(entry["content"].split(IMAGE)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return entry | {"content": parts or [{"type": "text", "text": ""}]}


def _optional_fields(message: Message) -> dict[str, Any]:
    """Its `OPTIONAL_FIELDS`, as templates name them."""
    entry: dict[str, Any] = {}
    if "reasoning" in message:
        entry["reasoning_content"] = message["reasoning"]
    if name := message.get("name"):  # only OpenAI's requests have one
        entry["name"] = name
    if "tool_call_id" in message:
        entry["tool_call_id"] = message["tool_call_id"]
    for call in message.get("tool_calls", ()):
        function = {**call["function"], "arguments": _as_object(call["function"]["arguments"])}
        entry.setdefault("tool_calls", []).append({**call, "function": function})
    return entry


def with_preamble(entries: TemplateMessages, preamble: TemplateMessages) -> TemplateMessages:
    """Put a model's own opening messages before the dialogue. A chat's system messages replace the model's."""
    own = list(itertools.takewhile(lambda entry: entry["role"] == "system", entries))
    return [*own, *(entry for entry in preamble if not (own and entry["role"] == "system")), *entries[len(own) :]]


def _as_object(arguments: str) -> dict[str, Any]:
    """The arguments as an object, which templates need. Arguments that were cut off become an empty one."""
    with suppress(ValueError, RecursionError, Refusal):
        if isinstance(parsed := json.loads(arguments), dict):
            return cleaned(parsed, MAX_ARGUMENT_DEPTH)
    return {}


def with_tool_names(messages: TemplateMessages) -> TemplateMessages:
    """Some templates label a result with its tool's name, which no API sends."""
    names: dict[str, str] = {}
    named = []
    for message in messages:
        if "tool_calls" in message:
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
        name = names and names.get(message.get("tool_call_id", ""))
        named.append({"name": name} | message if name else message)
    return named


def with_every_field(tool: dict[str, Any]) -> dict[str, Any]:
    """For templates that expect a description of the tool and of each parameter, and a type for each."""
    parameters = {"type": "object", "properties": {}, "required": []} | tool["function"].get("parameters", {})
    if isinstance(named := parameters["properties"], dict):
        parameters["properties"] = {
            name: {"description": "", "type": "any"} | (schema if isinstance(schema, dict) else {})
            for name, schema in named.items()
        }
    function = tool["function"] | {"description": tool["function"].get("description", ""), "parameters": parameters}
    return tool | {"function": function}


def joined_text(first: str, second: str) -> str:
    return "\n\n".join(filter(None, (first, second)))


def alternating(messages: TemplateMessages, *, keep_system: bool) -> TemplateMessages:
    """Make user and assistant messages alternate, for templates that insist on it.

    Otherwise one empty reply, or a user who interrupts a tool loop, would break the conversation for good.
    """
    merged: TemplateMessages = []
    for entry in messages:
        role = "user" if entry["role"] == "system" and not keep_system else entry["role"]
        last_role = merged[-1]["role"] if merged else "system"
        if (last_role, role) == ("system", "assistant"):
            merged.append({"role": "user", "content": ""})
        elif role == "user" and (last_role == "tool" or (merged and "tool_calls" in merged[-1])):
            merged.append({"role": "assistant", "content": FILLER})
        if merged and merged[-1]["role"] == role != "tool" and _are_texts(merged[-1], entry):
            merged[-1] = (
                merged[-1] | entry | {"role": role, "content": f"{merged[-1]['content']}\n\n{entry['content']}"}
            )
        else:
            merged.append({**entry, "role": role})
    return merged


def _are_texts(*entries: dict[str, Any]) -> bool:
    return all(isinstance(entry["content"], str) for entry in entries)
