"""One conversation, kept in step with the server."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from warmchat.client.errors import ChatError
from warmchat.client.link import Link, TokenSource
from warmchat.client.reply import Reply
from warmchat.protocol.codecs import JSON, MSGPACK, Codec, Frame, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import ID_RULE, is_id
from warmchat.protocol.messages import Message
from warmchat.protocol.transcript import Transcript

RESEND_SECONDS = 0.5
PREPARE_SECONDS = 0.1
DEEPEST = 200


def _input(
    content: str | None,
    messages: Sequence[Mapping[str, Any]] | None,
    parent: str | None,
    options: Mapping[str, Any] | None,
) -> Frame:
    listed = messages and [dict(message) for message in messages]
    return {"parent": parent, "content": content, "messages": listed, "options": dict(options or {})}


@dataclass(slots=True)
class _Pending:
    """A turn that has been sent and has not ended."""

    data: str | bytes
    reply: Reply
    accepted: asyncio.Event = field(default_factory=asyncio.Event)  # also set when it is refused
    sent: float = field(default_factory=time.monotonic)
    message_id: str | None = None
    cancelled: bool = False


class Chat:
    """`connect` makes it."""

    def __init__(
        self, session: str, link: Link, codec: Codec, retry_for: float, on_status: Callable[[Frame], None] | None
    ) -> None:
        self.session = session
        self.model = ""
        self.limits: dict[str, int] = {}
        self._link, self._codec, self._retry_for, self._on_status = link, codec, retry_for, on_status
        self._transcript = Transcript()
        self._pending: dict[str, _Pending] = {}
        self._typed: str | bytes | None = None  # the last `prepare`, until the next `send`
        self._preparing = False
        self._ready = asyncio.Event()
        self._failure: BaseException | None = None
        self._errands: set[asyncio.Task[None]] = set()

    @property
    def head(self) -> str:
        return self._transcript.head

    @property
    def messages(self) -> Mapping[str, Message]:
        """Every message of every branch, by id."""
        return self._transcript.messages

    def history(self) -> list[Message]:
        """The messages from the root to the head."""
        return self._transcript.path(self.head)

    async def send(
        self,
        content: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        parent: str | None = None,
        options: Mapping[str, Any] | None = None,
        reply: bool = True,
        interrupt: bool = False,
        abort: asyncio.Event | None = None,
    ) -> Reply:
        """Returns once the server has accepted the turn, and raises `ChatError` if it refuses.

        Setting `abort` stops the reply, which keeps its text.
        """
        self._raise_if_failed()
        turn = secrets.token_urlsafe(12)
        # The parent is always named, so that a late resend cannot land somewhere else.
        frame = {"type": "send", "turn": turn, **_input(content, messages, parent or self.head, options)}
        data = self._encode(frame | {"reply": reply, "interrupt": interrupt})
        self._typed = None
        pending = self._pending[turn] = _Pending(data, Reply(turn, lambda: self._cancel(turn)))
        try:
            await self._link.send(data)
            await pending.accepted.wait()
        except asyncio.CancelledError:
            self._run_errand(self._cancel(turn))
            raise
        if pending.message_id is None:
            await pending.reply.result()
        if abort:
            self._run_errand(pending.reply._cancel_on(abort))
        return pending.reply

    def prepare(
        self,
        content: str | None = None,
        *,
        messages: Sequence[Mapping[str, Any]] | None = None,
        parent: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """Say what `send` would be given now, for the server to read ahead. It may be called at every key."""
        with suppress(ChatError):  # `send` will say what is wrong with it
            self._typed = self._encode({"type": "prepare", **_input(content, messages, parent, options)})
            if not self._preparing and not self._failure:
                self._preparing = True
                self._run_errand(self._send_typed())

    def running(self) -> Reply | None:
        """The reply that is being generated, even if another client asked for it."""
        if not (message := self._transcript.running):
            return None
        turn = message["turn"]
        if turn not in self._pending:
            self._pending[turn] = _Pending("", Reply(turn, lambda: self._cancel(turn)))
            self._accept(turn, message["id"])
        return self._pending[turn].reply

    def _encode(self, frame: Frame) -> str | bytes:
        try:
            data = self._codec.encode(cleaned(frame, DEEPEST))
        except (TypeError, ValueError, OverflowError, Refusal) as error:
            raise ChatError("invalid", f"cannot send this turn: {error}") from None
        size = len(data.encode() if isinstance(data, str) else data)
        if size > self.limits["frame_bytes"]:  # the server would close the socket
            raise ChatError("invalid", f"the turn is {size} bytes, and the server takes {self.limits['frame_bytes']}")
        return data

    async def _send_typed(self) -> None:
        sent = None
        while self._typed not in (sent, None):
            await self._link.send(sent := self._typed or "")
            await asyncio.sleep(PREPARE_SECONDS)
        self._preparing = False

    async def _cancel(self, turn: str) -> None:
        if pending := self._pending.get(turn):
            pending.cancelled = True
            await self._link.send(self._codec.encode({"type": "cancel", "turn": turn}))

    async def _resend(self, turn: str, delay: float = 0) -> None:
        await asyncio.sleep(delay)
        if pending := self._pending.get(turn):
            if pending.cancelled:
                await self._cancel(turn)
            if pending.message_id is None and pending.cancelled:  # its `send` was withdrawn
                self._pending.pop(turn, None)
            elif pending.message_id is None:
                await self._link.send(pending.data)

    def _run_errand(self, errand: Any) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _read(self) -> None:
        try:
            async with aclosing(self._link.frames()) as frames:
                async for frame in frames:
                    self._handle(frame)
        except Exception as error:
            self._failure = error
        finally:
            self._failure = self._failure or ChatError("closed", "the chat was closed")
            self._ready.set()
            failure = (
                self._failure if isinstance(self._failure, ChatError) else ChatError("closed", repr(self._failure))
            )
            for turn in list(self._pending):
                self._fail(turn, failure)
            for errand in self._errands:
                errand.cancel()

    def _handle(self, frame: Frame) -> None:
        kind, turn = frame["type"], frame.get("turn", "")
        if kind == "ready":
            self._on_ready(frame)
        elif kind == "error" and turn in self._pending:
            self._on_error(turn, frame)
        elif kind == "status" and self._on_status:
            self._on_status(frame)
        elif kind in ("turn.started", "delta", "turn.done"):
            self._transcript.apply(frame)
            if turn in self._pending and (kind != "turn.started" or self._transcript.running):
                self._pending[turn].reply.tokens += frame.get("tokens", ())
                self._accept(turn, self.head)

    def _on_ready(self, frame: Frame) -> None:
        self.model, self.limits = frame["model"], frame["limits"]
        if not frame["resumed"]:
            self._transcript = Transcript(frame["messages"], frame["head"])
            for turn, pending in list(self._pending.items()):
                if pending.message_id:
                    self._accept(turn, pending.message_id)
        for turn in self._pending:
            self._run_errand(self._resend(turn))
        if self._typed:
            self._run_errand(self._link.send(self._typed))
        self._ready.set()

    def _on_error(self, turn: str, frame: Frame) -> None:
        pending = self._pending[turn]
        if frame["code"] == "duplicate_turn":
            self._accept(turn, frame["message_id"])
        elif frame["code"] == "store_unavailable" and time.monotonic() - pending.sent < self._retry_for:
            self._run_errand(self._resend(turn, RESEND_SECONDS))
        elif pending.message_id is None:
            self._fail(turn, ChatError(frame["code"], frame["message"], field=frame.get("field")))

    def _accept(self, turn: str, message_id: str) -> None:
        """The turn is known to have this message, so bring its reply up to date."""
        if message_id not in self.messages:
            self._fail(turn, ChatError("lost", "the server no longer has this turn"))
            return
        pending = self._pending[turn]
        pending.message_id = message_id
        pending.accepted.set()
        if pending.reply._update(self.messages[message_id]):
            del self._pending[turn]

    def _fail(self, turn: str, error: ChatError) -> None:
        pending = self._pending.pop(turn)
        pending.reply._finish(error)
        pending.accepted.set()

    def _raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure


@asynccontextmanager
async def connect(
    url: str = "ws://127.0.0.1:8000",
    session: str | None = None,
    *,
    token: TokenSource = None,
    msgpack: bool = False,
    retry_for: float = 120.0,
    on_status: Callable[[dict[str, Any]], None] | None = None,
) -> AsyncIterator[Chat]:
    """Open a session, a new one by default.

    `token` may be an async function, which is asked again at each reconnect. After the first connection, a server
    that is away is waited for up to `retry_for` seconds. `on_status` gets the `status` frames.
    """
    session = secrets.token_hex(8) if session is None else session
    if not is_id(session):
        raise ChatError("invalid", f"a session id is {ID_RULE}", field="session")
    codec = MSGPACK if msgpack else JSON
    chat = Chat(session, Link(url, session, token, codec, retry_for), codec, retry_for, on_status)
    reader = asyncio.create_task(chat._read())
    try:
        await chat._ready.wait()
        chat._raise_if_failed()
        yield chat
    finally:
        reader.cancel()
        await asyncio.wait([reader])
