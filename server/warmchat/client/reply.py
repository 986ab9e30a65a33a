"""One turn's reply, as the app sees it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from warmchat.client.errors import ChatError
from warmchat.protocol.messages import Message, TokenScore, is_running, text_of


class Reply:
    """Iterate over it for the text in pieces, each character once. `Chat.send` makes it."""

    def __init__(self, turn: str, cancel: Callable[[], Awaitable[None]]) -> None:
        self.turn = turn
        self.text = ""  # so far
        self.tokens: list[TokenScore] = []  # so far, with the option `logprobs`
        self._cancel = cancel
        self._outcome: Message | ChatError | None = None
        self._changed = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[str]:
        given = 0
        while self._outcome is None or given < len(self.text):
            if given == len(self.text):
                await self._changed.wait()
                continue
            piece, given = self.text[given:], len(self.text)
            yield piece
        await self.result()

    async def result(self) -> Message:
        """The finished message. One that failed on the server is returned too, with the reason `error`."""
        while self._outcome is None:
            await self._changed.wait()
        if isinstance(self._outcome, ChatError):
            raise self._outcome
        return self._outcome

    async def cancel(self) -> None:
        """Ask the server to stop. The reply ends soon after, and keeps its text."""
        if self._outcome is None:
            await self._cancel()

    def _update(self, message: Message) -> bool:
        """Take in the reply as the server now has it, and say whether it has ended."""
        text, running = text_of(message), is_running(message)
        if text.startswith(self.text):
            self.text = text
            self._finish(None if running else message)
        elif not (running and self.text.startswith(text)):  # a store that lost its tail may write it again
            self._finish(ChatError("lost", "the server lost the end of this reply, and now has a different one"))
        return self._outcome is not None

    def _finish(self, outcome: Message | ChatError | None) -> None:
        self._outcome = outcome
        self._changed.set()
        self._changed.clear()
