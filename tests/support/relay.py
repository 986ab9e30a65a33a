"""An HTTP relay to an outside engine. It notes each call, and can hold a stream, as if the engine were slow."""

import asyncio
import json
from contextlib import suppress

from tests.support.proxy import Proxy


class Relay(Proxy):
    def __init__(self, port):
        super().__init__(port)
        self.calls = []  # the bodies that have a prompt
        self.open_streams = 0
        self._events_left, self._released = None, asyncio.Event()

    @property
    def http_url(self):
        return self.url.replace("ws", "http", 1)

    def hold_after(self, events):
        self._events_left = events
        self._released.clear()

    def release(self):
        self._events_left = None
        self._released.set()

    def cut(self):
        count = super().cut()
        self.release()
        return count

    async def _pump(self, reader, writer, from_server=False):
        with suppress(OSError, asyncio.IncompleteReadError):
            await (self._answers(reader, writer) if from_server else self._requests(reader, writer))
        writer.close()

    async def _answers(self, reader, writer):
        while data := await reader.read(65536):
            for line in data.splitlines(keepends=True):
                if line.startswith(b"data: ") and self._events_left == 0:
                    await self._released.wait()
                elif line.startswith(b"data: ") and self._events_left:
                    self._events_left -= 1
                if writer.is_closing():
                    return
                writer.write(line)

    async def _requests(self, reader, writer):
        is_stream = False
        try:
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = head.lower().partition(b"content-length:")[2].partition(b"\r")[0]
                body = await reader.readexactly(int(length or 0))
                call = json.loads(body or "{}")
                self.calls += [call] if "prompt" in call else []
                self.open_streams += bool(call.get("stream")) - is_stream
                is_stream = bool(call.get("stream"))
                writer.write(head + body)
        finally:
            self.open_streams -= is_stream
