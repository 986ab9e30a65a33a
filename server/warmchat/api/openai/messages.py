"""Converts Chat Completions' messages and Responses' input items to native messages."""

from collections.abc import Iterable
from typing import Any

from warmchat.api.common.errors import invalid, unsupported
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import MessageCollector, Part, file_part, function_call, separated, text_part
from warmchat.api.openai.responses.compaction_item import compacted_messages
from warmchat.api.openai.tools import TOOL_ITEMS, custom_arguments, flat_name
from warmchat.prompt.history import system_message
from warmchat.protocol.messages import Message, text_of

HOSTED_ITEMS = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "tool_search_call",
)
TEXT_KINDS = ("text", "input_text", "output_text", "reasoning_text")
VERBOSITY = {"low": "Keep your answers short.", "medium": None, "high": "Answer in full detail."}


def _part(part: RequestFields) -> Part:
    kind = part.require("type", str)
    if kind in (*TEXT_KINDS, "refusal"):
        return text_part(part.require("refusal" if kind == "refusal" else "text", str))
    if kind == "input_image":
        part.refuse_unless("file_id")
        return {"type": "image_url", "image_url": {"url": part.require("image_url", str), "detail": part.any("detail")}}
    if kind == "image_url":
        return {"type": "image_url", "image_url": part.any("image_url")}
    if kind in ("file", "input_file"):
        file = part.nested_object("file") if kind == "file" else part
        for name in ("file_id", "file_url"):
            if file.any(name):
                raise unsupported(file.name(name), "the server keeps no files and fetches no URLs: send file_data")
        return file_part(file.require("file_data", str), file.take("filename", str))
    raise unsupported(part.name("type"), "this server takes text, images and files only")


def _content(message: RequestFields, field: str) -> Any:
    """Parts of text are lines, as in vLLM and llama.cpp."""
    given = message.any(field)
    if not isinstance(given, list):
        return given
    parts = [_part(RequestFields(part, f"{message.name(field)}.{index}")) for index, part in enumerate(given)]
    return separated(parts, "\n")


def _chat_call(call: RequestFields) -> dict[str, Any]:
    if call.given.get("type") == "custom":
        body = call.nested_object("custom")
        arguments = custom_arguments(body.require("input", str))
    else:
        call.refuse_unless("type", "function")
        body = call.nested_object("function")
        arguments = body.take("arguments", str) or "{}"
    return function_call(body.require("name", str), arguments, call.require("id", str))


def _item_call(kind: str, item: RequestFields) -> dict[str, Any]:
    is_custom = kind == "custom_tool_call"
    arguments = custom_arguments(item.require("input", str)) if is_custom else item.require("arguments", str)
    return function_call(flat_name(item), arguments, item.require("call_id", str))


class MessageConverter(MessageCollector):
    def add_chat(self, message: RequestFields) -> None:
        message.refuse_unless("audio")
        message.refuse_unless("function_call")
        calls = list(map(_chat_call, message.each("tool_calls")))
        role, content = message.any("role"), _content(message, "content")
        if role == "assistant" and content is None:
            content = message.take("refusal", str) or ""
        reasoning = message.take("reasoning_content", str) or message.take("reasoning", str)
        given = {"role": role, "content": content, "reasoning": reasoning, "tool_calls": calls}
        added = self._add(given | {"tool_call_id": message.any("tool_call_id")}, {"": message.place})
        if author := message.take("name", str):
            added["name"] = author

    def add_items(self, items: Iterable[RequestFields]) -> None:
        """Responses has separate items for a reply's reasoning, text and calls. They are merged into one message."""
        reply: dict[str, Any] | None = None
        for item in items:
            kind = item.take("type", str) or "message"
            if kind in ("function_call", "custom_tool_call"):
                call = _item_call(kind, item)
                reply = reply or self._add({"role": "assistant", "content": ""}, {})
                reply.setdefault("tool_calls", []).append(call)
            elif kind == "reasoning":
                text = "".join(_part(part).get("text", "") for part in item.each("content"))
                reply = self._add({"role": "assistant", "content": "", "reasoning": text}, {}) if text else reply
            elif kind in ("function_call_output", "custom_tool_call_output"):
                given = {
                    "role": "tool",
                    "content": _content(item, "output"),
                    "tool_call_id": item.take("call_id", str),
                }
                self._add(given, {"": item.place, "content": item.name("output")})
                reply = None
            elif kind == "message":
                added = self._add({"role": item.any("role"), "content": _content(item, "content")}, {"": item.place})
                if added["role"] == "assistant" and reply and not reply["content"]:
                    reply["content"] = self.messages.pop()["content"]
                elif added["role"] == "assistant" and reply and "tool_calls" in reply:  # text after its calls
                    reply["content"] = text_of(reply) + text_of(self.messages.pop())
                else:
                    reply = added if added["role"] == "assistant" else None
            elif kind == "compaction":
                for given in compacted_messages(item):
                    self._add(given, {"": item.name("encrypted_content")})
                reply = None
            elif kind not in (*HOSTED_ITEMS, *TOOL_ITEMS):
                raise unsupported(item.name("type"), f"this server takes no {kind[:64]!r} items")


def verbosity_hint(request: RequestFields) -> str | None:
    """Open models have no verbosity setting, so it becomes an instruction.

    It cannot be refused, because the Agents SDK sends `low` by default.
    """
    level = request.take("verbosity", str) or "medium"
    if level not in VERBOSITY:
        raise invalid(request.name("verbosity"), "expected low, medium or high")
    return VERBOSITY[level]


def with_hint(path: list[Message], hint: str | None) -> list[Message]:
    if hint and path and path[0]["role"] == "system":
        return [{**path[0], "content": f"{text_of(path[0])}\n\n{hint}"}, *path[1:]]
    return [system_message(hint), *path] if hint else path
