"""Collects a request's messages as native ones."""

import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, cast

from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.api.common.fields import RequestFields
from warmchat.documents.reader import NamedMessage
from warmchat.documents.text import is_marked
from warmchat.prompt.history import HistoryRule, continuing_history, openai_history
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import ImageUrl, Message, has_files, images_in
from warmchat.sessions.services import Services

Part = dict[str, Any]


def function_call(name: str, arguments: str, call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def file_part(data: str, name: str | None) -> Part:
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def separated(parts: list[Part], separator: str) -> list[Part]:
    """With `separator` between texts that follow one another. A document brings its own."""

    def after(before: Part, part: Part) -> Part:
        is_joined = before["type"] == part["type"] == "text" and before["text"] and not is_marked(before["text"])
        return text_part(separator + part["text"]) if is_joined else part

    return [*parts[:1], *itertools.starmap(after, itertools.pairwise(parts))]


def history_rule(request: RequestFields, path: Sequence[Message], *, continues: bool = False) -> HistoryRule:
    """A last message from the assistant is continued if the request says so, or by default if it `continues`."""
    asks, adds_prompt = request.take("continue_final_message", bool), request.take("add_generation_prompt", bool)
    if asks and adds_prompt:
        raise invalid("continue_final_message", "it cannot be combined with add_generation_prompt: true")
    if asks or adds_prompt is False:
        if path[-1]["role"] != "assistant" or "tool_calls" in path[-1]:
            field = "continue_final_message" if asks else "add_generation_prompt"
            raise invalid(field, "there is no reply to continue: the last message must be an assistant's text")
        return continuing_history
    return continuing_history if continues and asks is None and not adds_prompt else openai_history


class MessageCollector:
    """A dialect ignores a message's unknown fields, since clients send back whatever they were given."""

    def __init__(self, *, system_is_fixed: bool) -> None:
        self._system_is_fixed = system_is_fixed
        self.messages: list[Message] = []
        self.images: list[tuple[str, ImageUrl]] = []
        self._named: list[NamedMessage] = []
        self._has_files = False

    async def read_files(self, services: Services, owner: str) -> None:
        """Replace the messages' files with their text. Call it before the messages are used."""
        if self._has_files:
            with services.quota.request(owner):
                await services.documents.read_files(owner, self._named)

    def _add(self, given: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
        """See `renaming_fields` for `names`."""
        with renaming_fields(names):
            body = SentMessage.parse(given).body()
            if self._system_is_fixed and body["role"] == "system":
                raise invalid("role", "this server sets the system prompt itself")
        place = names.get("content", f"{names.get('')}.content")
        if isinstance(body["content"], list):
            for index, part in enumerate(body["content"]):
                self.images += [(f"{place}.{index}", image) for image in images_in([part])]
            self._has_files |= has_files(body["content"])
        message = {"id": secrets.token_hex(8), "parent": "", "turn": "", **body}
        self.messages.append(cast(Message, message))
        self._named.append((place, message))
        return message
