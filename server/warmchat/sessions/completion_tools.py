"""Runs an assistant's tools within a request of OpenAI's or Anthropic's APIs. Nothing of the steps is stored."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

from warmchat.assistants.toolbox import Result, Toolbox
from warmchat.protocol.messages import Call, Message
from warmchat.protocol.options import Options
from warmchat.serving.stream import ReplyStream

CANNOT_CONFIRM = Result("declined", "This call needs the user's confirmation, which cannot be asked for here.")


class CompletionTools:
    """For one reply."""

    def __init__(
        self,
        toolbox: Toolbox,
        owner: str,
        options: Options,
        start: Callable[[Sequence[Message], Options], Awaitable[ReplyStream]],
    ) -> None:
        """`start` begins a reply to the request's messages and some further ones."""
        self._toolbox, self._owner, self._options, self._start = toolbox, owner, options, start
        self._messages: list[Message] = []
        self._steps = 0

    async def next_step(self, text: str, calls: list[Call]) -> ReplyStream:
        """Make the calls that came after this text, and start the reply to their results."""
        results = await asyncio.gather(*map(self._call, calls))
        self._steps += 1
        self._messages.append(_message("assistant", text) | {"tool_calls": calls})
        for call, result in zip(calls, results, strict=True):
            self._messages.append(_message("tool", result.text) | {"tool_call_id": call["id"]})
        self._options = self._toolbox.options_after(self._options, self._steps)
        return await self._start(self._messages, self._options)

    async def _call(self, call: Call) -> Result:
        if self._toolbox.needs_confirmation(call):
            return CANNOT_CONFIRM
        return await self._toolbox.call(call, self._owner, secrets.token_urlsafe(9))


def _message(role: Literal["assistant", "tool"], text: str) -> Message:
    return Message(id=secrets.token_urlsafe(9), parent="", turn="", role=role, content=text)
