"""The sending half of a socket. Pushing never waits, so a slow reader holds up nobody."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress

from starlette.websockets import WebSocket, WebSocketDisconnect

from warmchat.api.backend import Backend
from warmchat.api.pieces import in_pieces
from warmchat.api.socket_protocol import protocol_of, send_pieces
from warmchat.assistants.binding import Binding
from warmchat.protocol.codecs import Codec, Frame
from warmchat.protocol.errors import Close
from warmchat.workers import is_large, rough_size

CLOSE_SECONDS = 30.0  # how long a reader that has fallen behind gets to reach the close frame
FRAME_OVERHEAD = 64  # bytes added to each queued frame's size when counting the backlog


class Outbox:
    def __init__(self, websocket: WebSocket, codec: Codec, backend: Backend) -> None:
        self._websocket, self._codec, self._metrics = websocket, codec, backend.metrics
        self._services, self._protocol = backend.services, protocol_of(websocket)
        self._max_backlog, self._heartbeat = backend.settings.max_backlog, backend.settings.heartbeat
        self.owner = ""  # who is charged for encoding large frames
        self.binding: Binding | None = None
        # A pushed frame is encoded at once, unless it is large.
        self._frames: deque[str | bytes | Frame | Iterator[Frame] | asyncio.Future[None]] = deque()
        self._paced_sends: set[asyncio.Future[None]] = set()
        self._has_ended = False
        self._backlog = 0
        self._blocked = False  # in a send, waiting for the reader
        self._idle_since: float | None = None  # with nothing to send
        self._pushed = asyncio.Event()
        self.closing: asyncio.Future[tuple[Close, str]] = asyncio.get_running_loop().create_future()
        self.server_fields: Frame = {}  # added to `ready`

    @property
    def is_closing(self) -> bool:
        return self.closing.done()

    def send_ready(self, ready: Frame, missed: Iterable[Frame]) -> None:
        # These frames are encoded lazily from the session's log, so they do not count as backlog.
        ready |= self.server_fields
        if self.binding:
            ready, missed = self.binding.shown(ready), map(self.binding.shown, missed)
        self._frames += (iter([ready]), iter(missed))
        self._pushed.set()

    def push(self, frame: Frame) -> None:
        if self.closing.done():
            return
        if self._blocked and self._backlog > self._max_backlog:
            self._frames.clear()
            self.close(Close.TOO_SLOW, "too slow to read (--max-backlog): reconnect and resume")
            return
        if self.binding:
            frame = self.binding.shown(frame)
        if frame["type"] == "error":
            self._metrics.errors.labels("socket", frame["code"]).inc()
        if frame["type"] != "delta" and is_large(frame):
            self._frames.append(frame)
            self._backlog += rough_size(frame)
        else:
            if self._send_now(data := self._codec.encode(frame)):
                return
            self._frames.append(data)
            self._backlog += len(data) + FRAME_OVERHEAD
        self._pushed.set()

    def send_paced(self, frames: Iterable[Frame]) -> asyncio.Future[None]:
        sent: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if self.closing.done() or self._has_ended:
            sent.set_result(None)
        else:
            self._frames += (iter(frames), sent)
            self._paced_sends.add(sent)
            self._pushed.set()
        return sent

    def close(self, code: Close, reason: str) -> None:
        """Close once the frames already pushed are sent."""
        if not self.closing.done():
            self._metrics.closes.labels(code.value).inc()
            self.closing.set_result((code, reason))
            self._pushed.set()

    async def run(self) -> None:
        """Send until the socket is closed, by either side."""
        heartbeats = asyncio.create_task(self._send_heartbeats())
        try:
            await self._run()
        finally:
            heartbeats.cancel()
            self._has_ended = True
            self._frames.clear()
            while self._paced_sends:
                self._paced_sends.pop().set_result(None)

    def _send_now(self, data: str | bytes) -> bool:
        """If nothing is ahead of it, skip the queue: waking the sending task costs as much as the send."""
        if self._idle_since is None or self._frames or not (self._protocol and self._protocol.send_now(data)):
            return False
        self._idle_since = time.monotonic()
        return True

    async def _run(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError):
            while True:
                await self._drain()
                if self.closing.done():
                    await self._websocket.close(*self.closing.result())
                    return
                self._pushed.clear()
                self._idle_since = time.monotonic()
                await self._pushed.wait()
                self._idle_since = None

    async def _send_heartbeats(self) -> None:
        """One timer for each period, and not one for each frame, which would cost as much as the frame."""
        while True:
            quiet = 0 if self._idle_since is None else time.monotonic() - self._idle_since
            if quiet >= self._heartbeat:
                self.push({"type": "heartbeat"})
                quiet = 0
            await asyncio.sleep(self._heartbeat - quiet)

    async def _drain(self) -> None:
        while self._frames:
            item = self._frames.popleft()
            if isinstance(item, str | bytes):
                self._backlog -= len(item) + FRAME_OVERHEAD
                await self._send(item)
            elif isinstance(item, dict):
                self._backlog -= rough_size(item)
                await self._send_large(item)
            elif isinstance(item, asyncio.Future):
                self._paced_sends.remove(item)
                item.set_result(None)
            else:
                for frame in item:
                    await (self._send_large(frame) if is_large(frame) else self._send(self._codec.encode(frame)))
                    await asyncio.sleep(0)

    async def _send_large(self, frame: Frame) -> None:
        services, is_snapshot = self._services, frame["type"] == "ready"
        self._blocked = True
        async with services.quota.downloads.of(self.owner) if is_snapshot else nullcontext():
            pieces = in_pieces(frame, self._codec, services.workers, self.owner)
            await send_pieces(self._websocket, pieces, is_binary=self._codec.binary)
        self._blocked = False

    async def _send(self, data: str | bytes) -> None:
        self._blocked = True
        await self._websocket.send({"type": "websocket.send", "text" if isinstance(data, str) else "bytes": data})
        self._blocked = False
