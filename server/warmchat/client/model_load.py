"""A chat's wait for a model that it has asked the server to load."""

import asyncio

from warmchat.client.errors import ChatError
from warmchat.protocol.codecs import Frame


class ModelLoad:
    def __init__(self, name: str) -> None:
        self.name = name
        self.frame: Frame = {"type": "prepare", "options": {"model": name}}
        self.ended = asyncio.Event()
        self.failure: ChatError | None = None

    def note(self, frame: Frame) -> None:
        """Take in any frame from the server."""
        is_about_a_model = "turn" not in frame and frame.get("field") == "options.model"
        if frame["type"] == "models":
            if any(choice["name"] == self.name and choice["loaded"] for choice in frame["models"]):
                self.ended.set()
        elif is_about_a_model and frame.get("model", self.name) == self.name:
            self.fail(ChatError(frame["code"], frame["message"], field=frame["field"]))

    def fail(self, error: ChatError) -> None:
        if not self.ended.is_set():
            self.failure = error
            self.ended.set()
