"""Collects a request's messages as native ones."""

import secrets
from collections.abc import Mapping
from typing import Any, cast

from warmchat.api.common.errors import invalid, renaming_fields
from warmchat.protocol.frames import SentMessage
from warmchat.protocol.messages import ImageUrl, Message, images_in


def function_call(name: str, arguments: str, call_id: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class MessageCollector:
    """A dialect ignores a message's unknown fields, since clients send back whatever they were given."""

    def __init__(self, *, system_is_fixed: bool) -> None:
        self._system_is_fixed = system_is_fixed
        self.messages: list[Message] = []
        self.images: list[tuple[str, ImageUrl]] = []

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
        message = {"id": secrets.token_hex(8), "parent": "", "turn": "", **body}
        self.messages.append(cast(Message, message))
        return message
