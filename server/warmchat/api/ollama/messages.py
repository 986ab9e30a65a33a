"""Converts Ollama's messages to native ones."""

import json
from typing import Any

from warmchat.api.common.errors import invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.common.messages import MessageCollector, function_call, text_part
from warmchat.output.parsers.interface import call_id


def _image_parts(owner: RequestFields) -> list[dict[str, Any]]:
    parts = []
    for index, image in enumerate(owner.take("images", list) or ()):
        if not isinstance(image, str):
            raise invalid(f"{owner.name('images')}.{index}", "expected an image in base64")
        url = image if image.startswith("data:") else f"data:application/octet-stream;base64,{image}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


class MessageConverter(MessageCollector):
    """Many clients keep no ids. A call then gets one from its place, and a result is matched to its call by name."""

    def __init__(self, *, system_is_fixed: bool) -> None:
        super().__init__(system_is_fixed=system_is_fixed)
        self._unanswered: dict[str, str] = {}  # the latest reply's calls: each one's tool, by its id

    def add(self, message: RequestFields) -> None:
        role, content = message.require("role", str).lower(), message.take("content", str) or ""
        given: dict[str, Any] = {}
        if role == "assistant":
            calls = [self._call(call, index) for index, call in enumerate(message.each("tool_calls"))]
            self._unanswered = {call["id"]: call["function"]["name"] for call in calls}
            given = {"reasoning": message.take("thinking", str), "tool_calls": calls}
        elif role == "tool":
            given = {"tool_call_id": self._answered_call(message)}
        self.add_text(role, content, message, **given)

    def add_text(self, role: str, text: str, images_from: RequestFields, **others: Any) -> None:
        images = _image_parts(images_from)
        content = [*images, text_part(text)] if images else text
        names = {"": images_from.place, "content": images_from.name("images" if images else "content")}
        self._add({"role": role, "content": content, **others}, names)

    def _call(self, call: RequestFields, index: int) -> dict[str, Any]:
        function = call.nested_object("function")
        arguments = function.any("arguments") or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        own_id = call.take("id", str) or call_id(f"{len(self.messages)} {index}")
        return function_call(function.require("name", str), text, own_id)

    def _answered_call(self, message: RequestFields) -> str | None:
        given, tool = message.take("tool_call_id", str), message.take("tool_name", str)
        by_name = (each for each, name in self._unanswered.items() if name == tool)
        found = given if given in self._unanswered else next(by_name, next(iter(self._unanswered), given))
        self._unanswered.pop(found or "", None)
        return found
