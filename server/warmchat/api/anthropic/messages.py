"""Converts a request's system prompt and messages to native messages."""

import json
import re
from collections.abc import Iterator
from typing import Any

from warmchat.api.common.errors import invalid, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import MessageCollector, function_call

# It differs in every request, so it would leave nothing of the cache, and it is not meant for the model.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")
SKIPPED_BLOCKS = re.compile(r"redacted_thinking|server_tool_use|\w+_tool_result")  # only Anthropic's servers make these


def _blocks(owner: RequestFields, field: str) -> Iterator[tuple[str, RequestFields]]:
    """Each block of a content, with its type."""
    given = owner.any(field)
    if not isinstance(given, str | list | None):
        raise invalid(owner.name(field), "expected a string or an array of blocks")
    for index, block in enumerate([{"type": "text", "text": given}] if isinstance(given, str) else given or ()):
        fields = RequestFields(block, f"{owner.name(field)}.{index}")
        if not SKIPPED_BLOCKS.fullmatch(kind := fields.require("type", str)):
            yield kind, fields


def _part(kind: str, block: RequestFields) -> dict[str, Any]:
    if kind in ("text", "tool_reference"):
        return {"type": "text", "text": block.require("text" if kind == "text" else "tool_name", str)}
    source = block.nested_object("source") if kind in ("image", "document") else RequestFields({})
    match kind, source.take("type", str):
        case "image", "base64":
            url = f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
            return {"type": "image_url", "image_url": {"url": url, "detail": block.any("detail")}}
        case "image", "url":
            return {"type": "image_url", "image_url": source.require("url", str)}
        case "document", "text":
            return {"type": "text", "text": source.require("data", str)}
    raise unsupported(block.name("type"), "this server takes text, images that are sent whole, and tool calls")


def _content(parts: list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """Blocks of text are paragraphs."""
    spaced = [
        part | {"text": f"\n\n{part['text']}"} if index and part["type"] == parts[index - 1]["type"] == "text" else part
        for index, part in enumerate(parts)
    ]
    return "".join(part["text"] for part in spaced) if all(part["type"] == "text" for part in parts) else spaced


class MessageConverter(MessageCollector):
    def add_system(self, owner: RequestFields, field: str) -> None:
        texts = [BILLING_LINE.sub("", block.require("text", str)) for _, block in _blocks(owner, field)]
        if text := "\n\n".join(filter(None, texts)):
            self._add({"role": "system", "content": text}, {"role": owner.name(field)})

    def add(self, message: RequestFields) -> None:
        match message.any("role"):
            case "system":
                self.add_system(message, "content")
            case "user":
                self._add_user(message)
            case "assistant":
                self._add_assistant(message)
            case _:
                raise invalid(message.name("role"), "expected user, assistant or system")

    def _add_user(self, message: RequestFields) -> None:
        parts, count = [], len(self.messages)
        for kind, block in _blocks(message, "content"):
            if kind != "tool_result":
                parts.append(_part(kind, block))
                continue
            result = [_part(*each) for each in _blocks(block, "content")]
            if block.take("is_error", bool):
                result.insert(0, {"type": "text", "text": "The call failed."})
            given = {"role": "tool", "content": _content(result), "tool_call_id": block.require("tool_use_id", str)}
            self._add(given, {"": block.place})
        if parts or len(self.messages) == count:
            self._add({"role": "user", "content": _content(parts)}, {"": message.place})

    def _add_assistant(self, message: RequestFields) -> None:
        parts, reasoning, calls = [], "", []
        for kind, block in _blocks(message, "content"):
            if kind == "thinking":
                reasoning += block.take("thinking", str) or ""
            elif kind == "tool_use":
                arguments = json.dumps(block.take("input", dict) or {}, ensure_ascii=False)
                calls.append(function_call(block.require("name", str), arguments, block.require("id", str)))
            else:
                parts.append(_part(kind, block))
        given = {"role": "assistant", "content": _content(parts), "reasoning": reasoning, "tool_calls": calls}
        self._add(given, {"": message.place})
