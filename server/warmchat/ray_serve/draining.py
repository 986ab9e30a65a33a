"""Ends an app's requests on demand, as uvicorn does when it stops."""

import asyncio

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmchat.protocol.errors import Close


class Drainable:
    def __init__(self, app: ASGIApp, grace: float) -> None:
        self._app, self._grace = app, grace
        self._deadlines: dict[asyncio.Timeout, str] = {}  # with the type of each one's request
        self._since: float | None = None

    def drain(self) -> None:
        """Close the sockets now, and give HTTP requests `grace` seconds. That goes for late arrivals too."""
        self._since = asyncio.get_running_loop().time()
        for deadline, kind in self._deadlines.items():
            deadline.reschedule(self._end_of(kind))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sent: set[str] = set()

        async def noting(message: Message) -> None:
            sent.add(message["type"])
            await send(message)

        deadline = asyncio.timeout_at(self._end_of(scope["type"]))
        try:
            async with deadline:
                self._deadlines[deadline] = scope["type"]
                await self._app(scope, receive, noting)
        except TimeoutError:
            if not deadline.expired():
                raise
            if scope["type"] == "websocket":
                await _close(scope, send, sent)
            elif not sent:
                body = {"code": "overloaded", "message": "this replica is stopping: try again"}
                await JSONResponse(body, 503)(scope, receive, send)
        finally:
            del self._deadlines[deadline]

    def _end_of(self, kind: str) -> float | None:
        return None if self._since is None else self._since + (self._grace if kind == "http" else 0)


async def _close(scope: Scope, send: Send, sent: set[str]) -> None:
    if not sent:  # a browser cannot see why a handshake failed
        await send({"type": "websocket.accept", "subprotocol": next(iter(scope.get("subprotocols", [])), None)})
    if "websocket.close" not in sent:
        await send({"type": "websocket.close", "code": int(Close.RESTARTING), "reason": "this replica is stopping"})
