"""The WebSocket connection to one session, which reconnects with exponential backoff and resumes."""

import asyncio
import random
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

from websockets import ConnectionClosed, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from warmchat.client.errors import ChatError
from warmchat.hosts import is_loopback
from warmchat.protocol.codecs import Codec, Frame
from warmchat.protocol.errors import FATAL, Close

TokenSource = str | Callable[[], Awaitable[str]] | None

FIRST_WAIT, LONGEST_WAIT = 0.05, 3.0
SCHEMES = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}


def socket_address(url: str) -> str:
    scheme, _, rest = url.rstrip("/").rpartition("://")
    rest = rest.removesuffix("/v1")  # as in the address for OpenAI's clients
    with suppress(ValueError):
        if (scheme or "ws") in SCHEMES and urlsplit(f"//{rest}").port != 0 and urlsplit(f"//{rest}").hostname:
            return f"{SCHEMES[scheme or 'ws']}://{rest}"
    raise ChatError("invalid", f"expected an address such as ws://127.0.0.1:8000, got {url!r}")


class Link:
    def __init__(self, url: str, session: str, token: TokenSource, codec: Codec, retry_for: float) -> None:
        self._url, self._session, self._token = socket_address(url), session, token
        self._codec, self._retry_for = codec, retry_for
        self._socket: ClientConnection | None = None  # set only after the server has sent `ready`
        self._cursor: str | None = None

    async def send(self, data: str | bytes) -> None:
        """Drops the data while disconnected, so the caller must send it again after the next `ready`."""
        if self._socket:
            with suppress(ConnectionClosed):
                await self._socket.send(data)

    async def frames(self) -> AsyncGenerator[Frame, None]:
        """Yield every frame, across reconnects. The generator ends only by raising `ChatError`."""
        wait, failing_since, refreshed = FIRST_WAIT, None, False
        while True:
            try:
                async with await self._open() as socket:
                    token = await self._token() if callable(self._token) else self._token
                    with suppress(ConnectionClosed):  # the `recv` below raises with the close code
                        await socket.send(self._codec.encode({"type": "hello", "token": token, "cursor": self._cursor}))
                    while True:
                        frame = self._codec.decode(await socket.recv())
                        self._cursor = frame.get("cursor", self._cursor)
                        if frame["type"] == "ready":
                            self._socket, wait, refreshed = socket, FIRST_WAIT, False
                        if frame["type"] != "error":
                            failing_since = None
                        yield frame
            except ConnectionClosed as closed:
                code, reason = (closed.rcvd.code, closed.rcvd.reason) if closed.rcvd else (1006, "")
                error = ChatError("closed", f"the connection closed with {code} {reason}".strip(), close_code=code)
            except (OSError, WebSocketException) as failure:
                error = ChatError("unreachable", f"cannot reach a warmchat server at {self._url}: {failure}")
            finally:
                self._socket = None
            failing_since = failing_since or time.monotonic()
            if error.close_code == Close.BAD_TOKEN and callable(self._token) and not refreshed:
                refreshed = True
            elif error.close_code in FATAL or not self._cursor or time.monotonic() - failing_since >= self._retry_for:
                raise error
            await asyncio.sleep(wait * random.uniform(0.5, 1))
            wait = min(2 * wait, LONGEST_WAIT)

    async def _open(self) -> ClientConnection:
        return await connect(
            f"{self._url}/v1/sessions/{self._session}",
            subprotocols=[Subprotocol(self._codec.subprotocol)],
            max_size=None,  # a snapshot holds the whole conversation
            compression=None,
            proxy=None if is_loopback(urlsplit(self._url).hostname or "") else True,
        )
