"""The WebSocket endpoint: the handshake, then one frame at a time."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from warmchat.api.access import binding_of, caller_of
from warmchat.api.auth import BadToken, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.frame_rate import SMALL_FRAME, RateLimit
from warmchat.api.jwks import KeysUnavailable
from warmchat.api.native.greeting import server_fields
from warmchat.api.native.inbox import Data, Fatal, Inbox
from warmchat.api.native.outbox import CLOSE_SECONDS, Outbox
from warmchat.api.native.preload import Preload
from warmchat.api.socket_protocol import allow_large_frames
from warmchat.protocol.codecs import CODECS, JSON, Codec, Frame, TooWide, cleaned
from warmchat.protocol.errors import Close, Refusal
from warmchat.protocol.frames import (
    ID_RULE,
    Answer,
    Cancel,
    Check,
    ClientFrame,
    Confirm,
    Hello,
    Input,
    Ping,
    Prepare,
    Send,
    is_id,
    parse_frame,
)
from warmchat.serving.generator import Generator
from warmchat.serving.pool.registry import ModelNotLoaded
from warmchat.serving.pool.residency import Claim
from warmchat.sessions.admission import ModelWait
from warmchat.sessions.session import Session
from warmchat.store.interface import SessionDamaged, SessionKey, StoreUnavailable

log = logging.getLogger(__name__)

INLINE_FRAME = 16 << 10  # bytes; a larger frame is parsed on a worker
MAX_EARLY_VALUES = 64  # in a frame that is decoded before `ready`, which is a hello or a ping
UNAVAILABLE = "the session store is unavailable"


class Connection:
    def __init__(self, websocket: WebSocket, codec: Codec, backend: Backend) -> None:
        self._websocket, self._codec, self._backend = websocket, codec, backend
        self._settings = backend.settings
        self.outbox = Outbox(websocket, codec, backend)
        self._turn: str | None = None  # of the frame being handled
        self._inbox = Inbox(websocket, self._settings.max_frame)
        self._rate = RateLimit(self._settings.max_frame_rate)
        self._preload = Preload(backend, self.outbox.push)

    async def read(self) -> None:
        try:
            await self._open()
        except Fatal as fatal:
            if fatal.refusal:
                self.outbox.push(fatal.refusal.frame())
            self.outbox.close(fatal.code, fatal.reason)
        except WebSocketDisconnect:
            pass

    async def _open(self) -> None:
        backend = self._backend
        if foreign := backend.origins.refusal(self._websocket.headers):
            raise Fatal(Close.FOREIGN_ORIGIN, foreign.close_reason, Refusal("forbidden", foreign.message))
        if not is_id(session_id := self._websocket.path_params["id"]):
            raise Fatal(Close.NO_HELLO, f"a session id is {ID_RULE}")
        with backend.waiting_room.seat(partial(self.outbox.close, Close.TRY_AGAIN, "too many sockets await a hello")):
            hello = await self._hello()
        try:
            identity = await caller_of(self._websocket, hello.token or bearer_token(self._websocket))
        except BadToken as error:
            raise Fatal(Close.BAD_TOKEN, str(error)) from None
        except KeysUnavailable as error:
            raise Fatal(Close.TRY_AGAIN, str(error)) from None
        allow_large_frames(self._websocket)
        self.outbox.owner, self.outbox.binding = identity.name, binding_of(self._websocket)
        seconds_left = None if identity.expires is None else identity.expires - time.time()
        try:
            async with asyncio.timeout(seconds_left):
                with backend.services.quota.socket(identity.name):
                    await self._wait_for_first_model()
                    with backend.sessions.use(SessionKey(identity.name, session_id)) as session:
                        await self._serve_session(session, hello.cursor)
        except TimeoutError:
            raise Fatal(Close.BAD_TOKEN, "the token has expired") from None
        except Refusal as refusal:
            raise Fatal(Close.TOO_MANY_SOCKETS, str(refusal), refusal) from None
        except SessionDamaged as error:
            raise Fatal(Close.NO_HELLO, "the session is damaged", Refusal("session_damaged", str(error))) from None
        except StoreUnavailable as error:
            log.warning("A socket was turned away: %s", error)
            raise Fatal(Close.TRY_AGAIN, UNAVAILABLE, Refusal("store_unavailable", UNAVAILABLE)) from None

    async def _hello(self) -> Hello:
        try:
            async with asyncio.timeout(self._settings.hello_timeout):
                data = await self._inbox.receive()
            if len(data) > SMALL_FRAME:
                raise Refusal("bad_frame", f"a hello is at most {SMALL_FRAME} bytes")
            frame = self._parse(data, MAX_EARLY_VALUES)
        except TooWide:
            frame = None
        except TimeoutError:
            raise Fatal(Close.NO_HELLO, f"no hello in {self._settings.hello_timeout:g} s (--hello-timeout)") from None
        except Refusal as refusal:
            raise Fatal(Close.NO_HELLO, "the first frame must be a valid hello", refusal) from None
        if not isinstance(frame, Hello):
            raise Fatal(Close.NO_HELLO, "the first frame must be hello")
        return frame

    async def _wait_for_first_model(self) -> None:
        backend = self._backend
        if not backend.loading.done():
            with Claim(backend.first_model) as claim:
                await self._wait_for(claim, {}, self._handle_before_ready)
            await asyncio.wait([backend.loading])
        if backend.failed:
            raise Fatal(Close.TRY_AGAIN, "the model could not be loaded")
        self.outbox.server_fields = await server_fields(backend, self.outbox.binding)

    async def _wait_for(
        self, claim: Claim[Generator], fields: Frame, handle: Callable[[Data], Awaitable[None]]
    ) -> None:
        """Send `status` frames with these fields until the load ends, and `handle` the frames that come meanwhile."""
        self._inbox.rewind()
        loading = asyncio.create_task(claim.wait(lambda status: self.outbox.push({"type": "status"} | fields | status)))
        try:
            while not loading.done():
                if (data := await self._inbox.receive_before(loading)) is not None:
                    await handle(data)
        finally:
            loading.cancel()

    async def _handle_before_ready(self, data: Data) -> None:
        with suppress(Refusal):  # an invalid frame is reported later, when it is handled
            if len(data) <= SMALL_FRAME and isinstance(self._parse(data, MAX_EARLY_VALUES), Ping):
                self.outbox.push({"type": "heartbeat"})
                return
        self._inbox.defer(data)

    async def _handle_during_load(self, session: Session, turn: str, data: Data) -> None:
        """Raises `Refusal` if the frame cancels or interrupts the `turn` that waits."""
        frame = None
        await asyncio.sleep(self._rate.penalty(len(data)))
        with suppress(Refusal):
            frame = await self._parse_any(session, data)
        self._turn = turn
        if isinstance(frame, Ping):
            self.outbox.push({"type": "heartbeat"})
            return
        self._inbox.defer(data, is_replaceable=isinstance(frame, Prepare))
        if isinstance(frame, Cancel):
            await session.cancel(frame.turn)
        elif isinstance(frame, Answer):
            await session.answer_now(frame.turn)
        is_interrupted = isinstance(frame, Send) and frame.interrupt and frame.turn != turn
        if is_interrupted or (isinstance(frame, Cancel) and frame.turn == turn):
            raise Refusal("cancelled", "the turn was cancelled while its model loaded")

    async def _send(self, session: Session, send: Send) -> None:
        """A turn is accepted only once its model has loaded, so it is checked alike whether or not it had to wait."""
        arrived, waited = time.time(), None
        with ExitStack() as held:
            while True:
                try:
                    return await session.send(self.outbox, send, waited)
                except ModelNotLoaded as missing:
                    name = missing.name
                held.close()  # another socket may have changed the model meanwhile
                if send.interrupt:  # that reply may be what keeps this model out
                    await session.cancel_running()
                held.enter_context(self._backend.services.quota.turn(session.key))
                waited = ModelWait(held.enter_context(self._backend.models.claim(name)), arrived)
                handle = partial(self._handle_during_load, session, send.turn)
                await self._wait_for(waited.claim, {"turn": send.turn}, handle)
                waited.claim.check()
                await self._preload.send_models()

    async def _serve_session(self, session: Session, cursor: str | None) -> None:
        try:
            await session.attach(self.outbox, cursor)
            while not self.outbox.is_closing:
                # Even 0 yields, so that a burst of frames cannot starve other sockets.
                await asyncio.sleep(await self._handle_next(session))
        finally:
            self._preload.stop()
            session.detach(self.outbox)

    async def _handle_next(self, session: Session) -> float:
        """Returns the seconds to wait before the next frame."""
        data = await self._inbox.next()
        penalty = self._rate.penalty(len(data))
        await self._handle(session, data, allowed=not penalty)
        return penalty

    async def _parse_any(self, session: Session, data: Data) -> ClientFrame:
        parse = partial(self._parse, data, self._settings.max_frame_values)
        is_small = len(data) <= INLINE_FRAME
        return parse() if is_small else await self._backend.services.workers.run(session.key.owner, parse)

    async def _handle(self, session: Session, data: Data, *, allowed: bool) -> None:
        refusal = None
        try:
            frame = await self._parse_any(session, data)
            if isinstance(frame, Cancel):  # always honoured, as it only ever saves work
                await session.cancel(frame.turn)
            elif isinstance(frame, Answer):  # likewise
                await session.answer_now(frame.turn)
            elif not allowed:
                limit = self._settings.max_frame_rate
                raise Refusal("rate_limited", f"more than {limit} frames a second (--max-frame-rate)")
            elif isinstance(frame, Send):
                await self._send(session, frame)
            elif isinstance(frame, Prepare):
                self._preload.prepare(frame, session.on_model_loaded)
                session.prepare(self.outbox, frame)
            elif isinstance(frame, Confirm):
                await session.confirm(frame)
            elif isinstance(frame, Check):
                self.outbox.push(await session.check(frame))
            elif isinstance(frame, Hello):
                raise Refusal("bad_frame", "hello may only be the first frame", field="type")
            else:
                self.outbox.push({"type": "heartbeat"})
        except Refusal as error:
            refusal = error.with_traceback(None)  # which would keep the frame in memory, in a cycle
        except SessionDamaged as error:
            refusal = Refusal("session_damaged", str(error))
        except StoreUnavailable as error:
            log.warning("A frame was refused: %s", error)
            refusal = Refusal("store_unavailable", f"{UNAVAILABLE}: send the same frame again")
        except (Fatal, WebSocketDisconnect):
            raise
        except Exception:
            log.exception("Handling a frame failed")
            refusal = Refusal("internal", "the server failed to handle this frame; its log has the cause")
        if refusal:
            self.outbox.push(refusal.frame(self._turn))

    def _parse(self, data: Data, max_values: int) -> ClientFrame:
        self._turn = None
        frame = self._codec.decode(data, max_values)
        self._turn = frame["turn"] if is_id(frame.get("turn")) else None
        parsed, binding = parse_frame(cleaned(frame, self._settings.max_nesting, data)), self.outbox.binding
        return binding.applied_to(parsed) if binding and isinstance(parsed, Input) else parsed


async def session_socket(websocket: WebSocket) -> None:
    offered = websocket.scope.get("subprotocols", [])
    codec = next((CODECS[name] for name in offered if name in CODECS), None)
    # Always accept first: a browser cannot see why a handshake failed, and fails one that picks no subprotocol.
    await websocket.accept(codec.subprotocol if codec else next(iter(offered), None))
    if offered and not codec:
        with suppress(WebSocketDisconnect, RuntimeError):
            await websocket.close(Close.NO_HELLO, f"the subprotocols are {' and '.join(CODECS)}")
        return
    connection = Connection(websocket, codec or JSON, backend_of(websocket))
    outbox = connection.outbox
    reader, writer = asyncio.create_task(connection.read()), asyncio.create_task(outbox.run())
    try:
        endings: list[asyncio.Future[Any]] = [reader, writer, outbox.closing]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if reader.done():
            reader.result()
        reader.cancel()
        if outbox.closing.done():
            await asyncio.wait([writer], timeout=CLOSE_SECONDS)
    finally:
        reader.cancel()
        writer.cancel()
        await asyncio.wait([reader, writer])
