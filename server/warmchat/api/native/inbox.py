"""The receiving half of a socket. Frames that come while a model loads are kept, to be handled in their order."""

import asyncio
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from warmchat.protocol.errors import Close, Refusal

MAX_DEFERRED_FRAMES = 16

Data = str | bytes


class Fatal(Exception):
    """Closes the socket."""

    def __init__(self, code: Close, reason: str, refusal: Refusal | None = None) -> None:
        self.code, self.reason, self.refusal = code, reason, refusal


class Inbox:
    def __init__(self, websocket: WebSocket, max_frame: int) -> None:
        self._websocket, self._max_frame = websocket, max_frame
        self._deferred: list[Data] = []
        self._to_see_again: list[Data] = []
        self._is_last_replaceable = False

    async def next(self) -> Data:
        waiting = self._deferred or self._to_see_again
        return waiting.pop(0) if waiting else await self.receive()

    def rewind(self) -> None:
        """Make `receive_before` begin with the deferred frames, as one may cancel the turn that now waits."""
        self._deferred, self._to_see_again = [], self._deferred + self._to_see_again

    async def receive(self) -> Data:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        data: Data = message["bytes"] if message.get("text") is None else message["text"]
        if len(data) > self._max_frame:  # under `warmchat serve`, uvicorn stops it before it is all read
            raise Fatal(Close.TOO_LARGE, f"the frame is over {self._max_frame} bytes (--max-frame)")
        return data

    async def receive_before(self, ending: asyncio.Future[Any]) -> Data | None:
        """A socket must be read even while it waits, or uvicorn would miss its pongs and drop it."""
        if self._to_see_again:
            return self._to_see_again.pop(0)
        receiving = asyncio.create_task(self.receive())
        try:
            await asyncio.wait([receiving, ending], return_when=asyncio.FIRST_COMPLETED)
            return receiving.result() if receiving.done() else None
        finally:
            receiving.cancel()

    def defer(self, data: Data, *, is_replaceable: bool = False) -> None:
        """A replaceable frame, which is a `prepare`, gives way to a next one."""
        if is_replaceable and self._is_last_replaceable and self._deferred:
            self._deferred.pop()
        self._deferred.append(data)
        self._is_last_replaceable = is_replaceable
        if len(self._deferred) > MAX_DEFERRED_FRAMES or sum(map(len, self._deferred)) > self._max_frame:
            raise Fatal(Close.TRY_AGAIN, "too many frames while a model loads")
