"""The Responses API over a WebSocket: one response at a time, in the order asked for."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.websockets import WebSocket, WebSocketDisconnect

from warmchat.api.auth import Identity
from warmchat.api.backend import backend_of
from warmchat.api.frame_rate import RateLimit
from warmchat.api.openai.endpoint import STALLED_SECONDS, decoded, error_response, identify, wait_for_model
from warmchat.api.openai.errors import ApiError, invalid
from warmchat.api.openai.fields import Fields
from warmchat.api.openai.response_events import Event
from warmchat.api.openai.response_store import ResponseStore
from warmchat.api.openai.responses import create
from warmchat.protocol.codecs import JSON

MAX_CONNECTION_SECONDS = 3600.0  # the specification's limit on a connection
MAX_QUEUED_REQUESTS = 64  # their total size is also limited, by --max-frame


class ResponseSocket:
    def __init__(self, websocket: WebSocket, identity: Identity) -> None:
        self._websocket, self._identity, self._backend = websocket, identity, backend_of(websocket)
        self._services = self._backend.services
        self._store = ResponseStore(self._backend, identity.name)
        self._waiting: asyncio.Queue[tuple[dict[str, Any], int]] = asyncio.Queue()
        self._waiting_bytes = 0

    async def run(self) -> None:
        left = min(MAX_CONNECTION_SECONDS, (self._identity.expires or float("inf")) - time.time())
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._work())]
        try:
            done, _ = await asyncio.wait(tasks, timeout=left, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        with suppress(ClientDisconnect, WebSocketDisconnect, RuntimeError):
            if done:
                done.pop().result()
            elif left < MAX_CONNECTION_SECONDS:
                await self._refuse(ApiError(401, "invalid_api_key", "the token has expired"))
            else:
                text = "the connection has been open for 60 minutes: open a new one"
                await self._refuse(ApiError(400, "websocket_connection_limit_reached", text))
            await self._websocket.close()

    async def _read(self) -> None:
        """Queue requests. This keeps reading during a response, so that a disconnect is noticed."""
        settings = self._services.settings
        rate = RateLimit(settings.max_frame_rate)
        while (message := await self._websocket.receive())["type"] != "websocket.disconnect":
            data = message["bytes"] if message.get("text") is None else message["text"]
            await asyncio.sleep(rate.penalty(len(data)))
            try:
                request = decoded(data, settings)
                if self._waiting.qsize() >= MAX_QUEUED_REQUESTS or self._waiting_bytes + len(data) > settings.max_frame:
                    raise ApiError(429, "rate_limit_exceeded", "too many requests are waiting on this connection")
            except Exception as error:
                await self._refuse(ApiError.of(error))
                continue
            if request.get("type") == "response.steer":
                await self._refuse_steer(request)
            else:
                self._waiting_bytes += len(data)
                self._waiting.put_nowait((request, len(data)))

    async def _work(self) -> None:
        while True:
            request, size = await self._waiting.get()
            self._waiting_bytes -= size
            if not await self._create(request):
                self._store.evict(request.get("previous_response_id"))

    async def _create(self, request: dict[str, Any]) -> bool:
        """Create one response, and return whether it succeeded."""
        fields = Fields(request)
        stream_fields: dict[str, str] = {}

        async def emit(events: Iterable[Event]) -> None:
            for event in events:
                await self._send(event | stream_fields)

        try:
            if name := fields.take("stream_id", str):
                stream_fields["stream_id"] = name
            if fields.any("type") != "response.create":
                raise invalid("type", "expected response.create")
            fields.any("stream")
            await wait_for_model(self._backend)
            return not isinstance(
                await create(self._services, self._store, self._identity.name, fields, emit), ApiError
            )
        except ClientDisconnect:
            raise
        except Exception as error:
            await self._refuse(ApiError.of(error), **stream_fields)
            return False

    async def _refuse(self, error: ApiError, **stream_fields: str) -> None:
        error.counted(self._backend.metrics)
        await self._send({"type": "error", "status": error.status, "error": error.fields(), **stream_fields})

    async def _refuse_steer(self, request: dict[str, Any]) -> None:
        error = ApiError(400, "steering_not_supported", "this server cannot steer a response").fields()
        steer = {name: request.get(name) for name in ("previous_response_id", "input")}
        with suppress(ValueError):  # it holds a NaN, and cannot be sent back
            await self._send({"type": "response.steer.failed", "sequence_number": 0, "steer": steer, "error": error})

    async def _send(self, event: Event) -> None:
        text = str(JSON.encode(event))
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                await self._websocket.send_text(text)
        except (OSError, WebSocketDisconnect, RuntimeError):
            raise ClientDisconnect from None


async def response_socket(websocket: WebSocket) -> None:
    with ExitStack() as quota_slot:
        try:
            identity = identify(websocket)
            quota_slot.enter_context(backend_of(websocket).services.quota.socket(identity.name))
        except Exception as error:
            failure = ApiError.of(error).counted(backend_of(websocket).metrics)
            await websocket.send_denial_response(error_response(failure))
            return
        await websocket.accept()
        await ResponseSocket(websocket, identity).run()
