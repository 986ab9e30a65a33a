"""The WebSocket endpoint: the handshake, then one frame at a time."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from warmchat.api.auth import BadToken, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.frame_rate import SMALL_FRAME, RateLimit
from warmchat.api.native.outbox import CLOSE_SECONDS, Outbox
from warmchat.api.origins import foreign_reason
from warmchat.api.socket_protocol import allow_large_frames
from warmchat.protocol.codecs import CODECS, JSON, Codec, TooWide, cleaned
from warmchat.protocol.errors import Close, Refusal
from warmchat.protocol.frames import ID_RULE, Cancel, ClientFrame, Hello, Ping, Prepare, Send, is_id, parse_frame
from warmchat.sessions.session import Session
from warmchat.store.interface import SessionDamaged, SessionKey, StoreUnavailable

log = logging.getLogger(__name__)

STATUS_SECONDS = 0.25
INLINE_FRAME = 16 << 10  # bytes; a larger frame is parsed on a worker
MAX_EARLY_FRAMES = 16  # kept while the model loads
MAX_EARLY_VALUES = 64  # in a frame that is decoded before `ready`, which is a hello or a ping
UNAVAILABLE = "the session store is unavailable"


class Fatal(Exception):
    def __init__(self, code: Close, reason: str, refusal: Refusal | None = None) -> None:
        self.code, self.reason, self.refusal = code, reason, refusal


class Connection:
    def __init__(self, websocket: WebSocket, codec: Codec, backend: Backend) -> None:
        self._websocket, self._codec, self._backend = websocket, codec, backend
        self._settings = backend.settings
        self.outbox = Outbox(websocket, codec, backend)
        self._turn: str | None = None  # of the frame being handled
        self._early: list[str | bytes] = []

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
        if reason := foreign_reason(self._websocket, self._settings, has_auth=backend.auth.required):
            raise Fatal(Close.FOREIGN_ORIGIN, reason)
        if not is_id(session_id := self._websocket.path_params["id"]):
            raise Fatal(Close.NO_HELLO, f"a session id is {ID_RULE}")
        with backend.waiting_room.seat(partial(self.outbox.close, Close.TRY_AGAIN, "too many sockets await a hello")):
            hello = await self._hello()
        try:
            identity = backend.auth.identify(hello.token or bearer_token(self._websocket))
        except BadToken as error:
            raise Fatal(Close.BAD_TOKEN, str(error)) from None
        allow_large_frames(self._websocket)
        self.outbox.owner = identity.name
        seconds_left = None if identity.expires is None else identity.expires - time.time()
        try:
            async with asyncio.timeout(seconds_left):
                with backend.services.quota.socket(identity.name):
                    await self._wait_for_model()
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
                data = await self._receive()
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

    async def _wait_for_model(self) -> None:
        backend = self._backend
        while not backend.loading.done():
            self.outbox.push({"type": "status", **backend.loading_status()})
            # Keep receiving, or uvicorn would stop reading the socket, miss its pongs and drop it.
            with suppress(TimeoutError):
                async with asyncio.timeout(STATUS_SECONDS):
                    while True:
                        self._queue_early_frame(await self._receive())
        if backend.failed:
            raise Fatal(Close.TRY_AGAIN, "the model could not be loaded")
        model, settings = backend.model, self._settings
        limits = {"context": model.context, "frame_bytes": settings.max_frame, "session_bytes": settings.max_session}
        limits |= {"frames_per_second": settings.max_frame_rate, "turns": settings.max_turns}
        self.outbox.server_fields = {
            "model": model.name,
            "limits": limits,
            "defaults": model.defaults.given(),
            "fixed_system": settings.system_prompt is not None,
            "images": model.prompts.multimodal.image_encoder is not None,
            "soft_prompts": list(model.prompts.multimodal.soft_prompts),
        }

    def _queue_early_frame(self, data: str | bytes) -> None:
        with suppress(Refusal):  # an invalid frame is reported later, when it is handled
            if len(data) <= SMALL_FRAME and isinstance(self._parse(data, MAX_EARLY_VALUES), Ping):
                self.outbox.push({"type": "heartbeat"})
                return
        self._early.append(data)
        if len(self._early) > MAX_EARLY_FRAMES or sum(map(len, self._early)) > self._settings.max_frame:
            raise Fatal(Close.TRY_AGAIN, "too many frames before ready")

    async def _serve_session(self, session: Session, cursor: str | None) -> None:
        rate = RateLimit(self._settings.max_frame_rate)
        try:
            await session.attach(self.outbox, cursor)
            while True:
                # Even 0 yields, so that a burst of frames cannot starve other sockets.
                await asyncio.sleep(await self._handle_next(session, rate))
        finally:
            session.detach(self.outbox)

    async def _handle_next(self, session: Session, rate: RateLimit) -> float:
        """Returns the seconds to wait before the next frame."""
        data = self._early.pop(0) if self._early else await self._receive()
        penalty = rate.penalty(len(data))
        await self._handle(session, data, allowed=not penalty)
        return penalty

    async def _handle(self, session: Session, data: str | bytes, *, allowed: bool) -> None:
        refusal = None
        try:
            parse = partial(self._parse, data, self._settings.max_frame_values)
            is_small = len(data) <= INLINE_FRAME
            frame = parse() if is_small else await self._backend.services.workers.run(session.key.owner, parse)
            if isinstance(frame, Cancel):  # always honoured, as it only ever saves work
                await session.cancel(frame.turn)
            elif not allowed:
                limit = self._settings.max_frame_rate
                raise Refusal("rate_limited", f"more than {limit} frames a second (--max-frame-rate)")
            elif isinstance(frame, Send):
                await session.send(self.outbox, frame)
            elif isinstance(frame, Prepare):
                session.prepare(self.outbox, frame)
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
        except Exception:
            log.exception("Handling a frame failed")
            refusal = Refusal("internal", "the server failed to handle this frame; its log has the cause")
        if refusal:
            self.outbox.push(refusal.frame(self._turn))

    async def _receive(self) -> str | bytes:
        message = await self._websocket.receive()
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        data: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        if len(data) > self._settings.max_frame:  # under `warmchat serve`, uvicorn stops it before it is all read
            raise Fatal(Close.TOO_LARGE, f"the frame is over {self._settings.max_frame} bytes (--max-frame)")
        return data

    def _parse(self, data: str | bytes, max_values: int) -> ClientFrame:
        self._turn = None
        frame = self._codec.decode(data, max_values)
        self._turn = frame["turn"] if is_id(frame.get("turn")) else None
        return parse_frame(cleaned(frame, self._settings.max_nesting, data))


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
