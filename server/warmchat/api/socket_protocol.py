"""uvicorn's WebSocket protocol, with what ASGI lacks: a small limit before a token, sending at once or in pieces."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request
from websockets.protocol import State

from warmchat.api.frame_rate import SMALL_FRAME

EXTENSION = "warmchat.protocol"
MAX_UNIDENTIFIED_BYTES = SMALL_FRAME + 1024  # with room for the frames' own headers


class SocketProtocol(WebSocketsSansIOProtocol):
    is_identified = False
    _unidentified_bytes = 0
    _is_discarding = False

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            extensions: dict[str, Any] = self.scope["extensions"]
            extensions[EXTENSION] = self

    def data_received(self, data: bytes) -> None:
        if self._is_discarding:
            return
        if self.handshake_initiated and not self.is_identified:
            self._unidentified_bytes += len(data)
        super().data_received(data)
        # Reading pauses while a whole frame waits for the app, and that may be a hello with a send behind it.
        if not self.is_identified and self._unidentified_bytes > MAX_UNIDENTIFIED_BYTES and not self.read_paused:
            self._is_discarding = True
            self.conn.reader.buffer.clear()
            self.frames.clear()
            # The app then refuses the frame as it would the whole one.
            self.queue.put_nowait({"type": "websocket.receive", "bytes": bytes(SMALL_FRAME + 1)})
            self._end_if_closed()

    async def send(self, message: Any) -> None:
        await super().send(message)
        if self._is_discarding:
            self._end_if_closed()

    def send_now(self, data: str | bytes) -> bool:
        """Send a message without waiting. Return False, having sent nothing, if the reader is behind or has gone."""
        # uvloop raises at a write to a transport that has failed, and reports the failure only in its next iteration.
        if not self.writable.is_set() or self.transport.is_closing() or self.conn.state is not State.OPEN:
            return False
        if isinstance(data, bytes):
            self.conn.send_binary(data)
        else:
            self.conn.send_text(data.encode())
        self.transport.write(b"".join(self.conn.data_to_send()))
        return True

    async def send_fragment(self, data: bytes, *, is_binary: bool, is_last: bool) -> None:
        await self.writable.wait()
        if self.disconnected or self.conn.state is not State.OPEN:
            raise WebSocketDisconnect
        if self.conn.expect_continuation_frame:
            self.conn.send_continuation(data, is_last)
        else:
            (self.conn.send_binary if is_binary else self.conn.send_text)(data, is_last)
        self.transport.write(b"".join(self.conn.data_to_send()))

    def _end_if_closed(self) -> None:
        """The client's answer to a close would be discarded too, so do not make it wait."""
        if self.close_sent and not self.transport.is_closing():
            self.transport.write_eof()


def protocol_of(websocket: WebSocket) -> SocketProtocol | None:
    """None under another ASGI server, such as Ray Serve's proxy."""
    protocol: SocketProtocol | None = (websocket.scope.get("extensions") or {}).get(EXTENSION)
    return protocol


def allow_large_frames(websocket: WebSocket) -> None:
    if protocol := protocol_of(websocket):
        protocol.is_identified = True


async def send_pieces(websocket: WebSocket, pieces: AsyncIterator[bytes], *, is_binary: bool) -> None:
    """Send them as one message."""
    if protocol := protocol_of(websocket):
        async for piece in pieces:
            await protocol.send_fragment(piece, is_binary=is_binary, is_last=False)
        await protocol.send_fragment(b"", is_binary=is_binary, is_last=True)
    else:
        data = b"".join([piece async for piece in pieces])
        await (websocket.send_bytes(data) if is_binary else websocket.send_text(data.decode()))
