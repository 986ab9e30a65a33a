"""A bare socket that speaks the protocol, with none of the project's own client or codecs."""

import asyncio
import json
import secrets
from typing import Annotated

import msgpack
from pydantic import Field, TypeAdapter
from websockets import ConnectionClosed
from websockets.asyncio.client import connect

from tests.support.servers import PATIENCE
from warmchat.protocol.events import ServerFrame

SERVER_FRAME = TypeAdapter(Annotated[ServerFrame, Field(discriminator="type")])
LOGGED = ("turn.started", "delta", "turn.step", "tool", "turn.done")


class Wire:
    def __init__(self, socket):
        self.socket, self.binary = socket, socket.subprotocol == "warmchat.v1.msgpack"
        self.ready, self.events = None, []

    @classmethod
    async def connect(cls, server, session="s", binary=False, **options):
        options.setdefault("subprotocols", ["warmchat.v1.msgpack"] if binary else None)
        options |= {"proxy": None, "max_size": None, "compression": None, "close_timeout": 0.2}
        return cls(await connect(f"{server.url}/v1/sessions/{session}", **options))

    @classmethod
    async def open(cls, server, session="s", cursor=None, token=None, **options):
        wire = await cls.connect(server, session, **options)
        await wire.send("hello", cursor=cursor, token=token)
        wire.ready = await wire.expect("ready")
        return wire

    async def send(self, kind, **fields):
        frame = {"type": kind, **fields}
        await self.socket.send(msgpack.packb(frame) if self.binary else json.dumps(frame))

    async def receive(self):
        data = await asyncio.wait_for(self.socket.recv(), PATIENCE)
        assert isinstance(data, bytes) == self.binary
        frame = msgpack.unpackb(data) if self.binary else json.loads(data)
        SERVER_FRAME.validate_python(frame, strict=True, extra="forbid")  # the web client's types rest on this
        if frame["type"] in LOGGED:
            self.events.append(frame)
        return frame

    async def expect(self, kind):
        while (frame := await self.receive())["type"] != kind:
            assert frame["type"] != "error", frame
        return frame

    async def start(self, content=None, *, turn=None, max_tokens=20, options=None, **fields):
        turn = turn or secrets.token_hex(4)
        options = {"max_tokens": max_tokens, **(options or {})}
        await self.send("send", turn=turn, content=content, options=options, **fields)
        return turn

    async def done(self, turn):
        while (frame := await self.expect("turn.done"))["turn"] != turn:
            pass
        return frame["message"]

    async def turn(self, *arguments, **fields):
        return await self.done(await self.start(*arguments, **fields))

    async def refused(self, *arguments, **fields):
        await self.start(*arguments, **fields)
        return await self.expect("error")

    async def closed(self):
        """Read to the end, and return the close frame."""
        try:
            while True:
                await self.receive()
        except ConnectionClosed as closed:
            return closed.rcvd

    def drop(self):
        self.socket.transport.abort()

    def text(self, turn):
        return "".join(event["text"] for event in self.events if event["type"] == "delta" and event["turn"] == turn)
