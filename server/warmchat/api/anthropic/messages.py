"""Converts a request's system prompt and messages to native messages."""

import json
import re
from collections.abc import Iterator

from warmchat.api.common.errors import invalid, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import MessageCollector, Part, file_part, function_call, separated, text_part
from warmchat.documents.text import marked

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


def _texts(owner: RequestFields, field: str) -> str:
    blocks = list(_blocks(owner, field))
    for kind, block in blocks:
        if kind != "text":
            raise unsupported(block.name("type"), "expected text here: send an image as a block of its own")
    return "\n\n".join(block.require("text", str) for _, block in blocks)


def _document(block: RequestFields) -> list[Part]:
    source, title, context = block.nested_object("source"), block.take("title", str), block.take("context", str)
    match source.require("type", str):
        case "base64":
            part = file_part(source.require("data", str), title)
        case "text":
            part = text_part(marked(source.require("data", str), name=title or ""))
        case "content":
            part = text_part(marked(_texts(source, "content"), name=title or ""))
        case _:
            raise unsupported(source.name("type"), "the server keeps no files and fetches no URLs: send the data")
    return [part, text_part(context)] if context else [part]


def _image(block: RequestFields) -> Part:
    block.nested_object("transformations").refuse_unless("oversized_image", "downsize")
    source = block.nested_object("source")
    if source.require("type", str) != "base64":
        raise unsupported(source.name("type"), "the server keeps no files and fetches no URLs: send the data")
    url = f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
    return {"type": "image_url", "image_url": {"url": url, "detail": block.any("detail")}}


def _parts(kind: str, block: RequestFields) -> list[Part]:
    match kind:
        case "text" | "tool_reference":
            return [text_part(block.require("text" if kind == "text" else "tool_name", str))]
        case "image":
            return [_image(block)]
        case "document":
            return _document(block)
        case "search_result":
            names = {name: block.require(name, str) for name in ("source", "title")}
            return [text_part(marked(_texts(block, "content"), "search_result", **names))]
    raise unsupported(block.name("type"), "this server takes text, images, documents, search results and tool calls")


def _content(parts: list[Part]) -> str | list[Part]:
    """Blocks of text are paragraphs."""
    spaced = separated(parts, "\n\n")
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
                parts += _parts(kind, block)
                continue
            result = [part for each in _blocks(block, "content") for part in _parts(*each)]
            if block.take("is_error", bool) or block.take("status", str) == "failed":
                result.insert(0, text_part("The call failed."))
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
                parts += _parts(kind, block)
        given = {"role": "assistant", "content": _content(parts), "reasoning": reasoning, "tool_calls": calls}
        self._add(given, {"": message.place})
