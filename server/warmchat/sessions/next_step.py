"""Builds what follows a step's tool results: the turn's next reply, and the events that store both."""

import secrets
from typing import cast

from warmchat.protocol.messages import STEP_SEPARATOR, Message, text_of
from warmchat.sessions.log import Entry


class NextStep:
    """All of a turn's text moves on to its newest reply, so that the turn's deltas add up to its last message."""

    def __init__(self, called: Message, results: list[Message]) -> None:
        """`called` is the finished reply that made the calls."""
        text, ends = text_of(called), called.get("steps", [])
        self._separator = STEP_SEPARATOR if len(text) > (ends or [0])[-1] else ""
        text += self._separator
        self.reply = Message(
            id=secrets.token_urlsafe(9),
            parent=results[-1]["id"],
            turn=called["turn"],
            role="assistant",
            content=text,
            reason=None,
            model=called["model"],
            steps=[*ends, len(text)],
        )
        emptied = cast(Message, {name: value for name, value in called.items() if name != "steps"} | {"content": ""})
        self.added = [*results, self.reply]
        self.messages = [emptied, *self.added]

    def entries(self) -> list[Entry]:
        turn = self.reply["turn"]
        separator: list[Entry] = [({"type": "delta", "turn": turn, "text": self._separator}, None)]
        return [
            *(separator if self._separator else []),
            ({"type": "turn.step", "turn": turn, "messages": self.messages}, None),
        ]
