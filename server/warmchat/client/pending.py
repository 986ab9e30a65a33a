"""The chat's internal state for an unfinished turn. `Reply` is the app's view of the same turn."""

import asyncio
import inspect
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from warmchat.client.errors import ChatError
from warmchat.client.logits import Logits, LogitsReader
from warmchat.client.reply import Reply
from warmchat.protocol.codecs import Frame


def check_reader(options: Mapping[str, Any], on_logits: LogitsReader | None) -> None:
    for name in ("logits", "prompt_logits"):
        if options.get(name) and not on_logits:
            raise ChatError("invalid", f"options.{name}: give on_logits to read them", field=f"options.{name}")


def scores_prompt(options: Mapping[str, Any]) -> bool:
    return options.get("prompt_logprobs") is not None or bool(options.get("prompt_logits"))


@dataclass(slots=True)
class Pending:
    """A turn that has been sent and has not ended."""

    data: str | bytes
    reply: Reply
    on_logits: LogitsReader | None = None
    scores_prompt: bool = False  # such a turn runs a prefill even with `reply=False`
    answered: asyncio.Event = field(default_factory=asyncio.Event)  # set when the turn is accepted or refused
    sent: float = field(default_factory=time.monotonic)
    accepted: bool = False
    watched: bool = False  # this client has received every event since `turn.started`
    message_id: str | None = None
    cancelled: bool = False
    must_answer: bool = False
    abort: asyncio.Event | None = None  # until it is being watched

    def accept(self) -> None:
        self.accepted = True
        self.reply.missed_scores |= not self.watched
        self.answered.set()

    def note(self, event: Frame) -> None:
        """Record what the transcript does not keep from a logged event: its logprobs, and that the turn started."""
        self.reply._add_scores(event)
        if event["type"] == "turn.started":
            self.watched = True
            if self.scores_prompt:
                self.accept()

    def reconnected(self, resumed: bool) -> None:
        self.watched &= resumed
        if self.on_logits or (self.accepted and not resumed):  # logits are never replayed
            self.reply.missed_scores = True

    async def hand_over(self, frame: Frame) -> None:
        if self.on_logits and inspect.isawaitable(reading := self.on_logits(Logits.from_frame(frame))):
            await reading
