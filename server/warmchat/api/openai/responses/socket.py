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
from warmchat.api.common.endpoint import (
    QUIET_SECONDS,
    decoded,
    error_response,
    identify,
    model_for,
    wait_for_model,
)
from warmchat.api.common.errors import ApiError, invalid
from warmchat.api.common.fields import RequestFields
from warmchat.api.frame_rate import RateLimit
from warmchat.api.http import STALLED_SECONDS
from warmchat.api.openai.dialect import OPENAI
from warmchat.api.openai.responses.create import ROUTE, create
from warmchat.api.openai.responses.events import Event, ResponseEvents
from warmchat.api.openai.responses.steering import Steering, steer_failure, steered_items
from warmchat.api.openai.responses.store import ResponseStore
from warmchat.api.socket_protocol import allow_large_frames
from warmchat.protocol.codecs import JSON

MAX_CONNECTION_SECONDS = 3600.0  # the specification's limit on a connection
MAX_QUEUED_REQUESTS = 64  # their total size is also limited, by --max-frame
MAX_STEERABLE = 16  # responses that are remembered, with any input that waits for their calls' results


class ResponseSocket:
    def __init__(self, websocket: WebSocket, identity: Identity) -> None:
        self._websocket, self._identity, self._backend = websocket, identity, backend_of(websocket)
        self._services = self._backend.services
        self._store = ResponseStore(self._backend, identity.name)
        self._waiting: asyncio.Queue[tuple[dict[str, Any], int]] = asyncio.Queue()
        self._waiting_bytes = 0
        self._steerings: dict[str, Steering] = {}  # by response, the oldest first
        self._sent_at = time.monotonic()

    async def run(self) -> None:
        left = min(MAX_CONNECTION_SECONDS, (self._identity.expires or float("inf")) - time.time())
        tasks = [asyncio.create_task(self._read()), asyncio.create_task(self._work())]
        try:
            with self._services.erasure_watchers.watching(self._identity.name, self._store.forget):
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
        rate = RateLimit(self._services.settings.max_frame_rate)
        while await self._read_next(rate):
            pass

    async def _read_next(self, rate: RateLimit) -> bool:
        if (message := await self._websocket.receive())["type"] == "websocket.disconnect":
            return False
        data = message["bytes"] if message.get("text") is None else message["text"]
        await asyncio.sleep(rate.delay(len(data)))
        try:
            request = await decoded(data, self._backend, self._identity.name)
            is_full = self._waiting.qsize() >= MAX_QUEUED_REQUESTS
            if is_full or self._waiting_bytes + len(data) > self._services.settings.max_frame:
                raise ApiError(429, "rate_limit_exceeded", "too many requests are waiting on this connection")
        except Exception as error:
            await self._refuse(ApiError.of(error))
            return True
        if request.get("type") == "response.steer":
            await self._steer(request, len(data))
        else:
            self._waiting_bytes += len(data)
            self._waiting.put_nowait((request, len(data)))
        return True

    async def _work(self) -> None:
        while True:
            request, size = await self._waiting.get()
            self._waiting_bytes -= size
            while successor := await self._respond(request):
                request = successor
            del request  # or an idle socket would keep it

    async def _respond(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the request for a successor, if steering calls for one at once."""
        previous = request.get("previous_response_id")
        earlier = self._steerings.get(previous) if isinstance(previous, str) else None
        if earlier and earlier.items:
            request = request | {"input": earlier.added_to(request.get("input"))}
        steering, has_succeeded = await self._create(request)
        if not has_succeeded:
            self._store.evict(previous)
        if earlier:
            if not steering:
                await self._send_all(earlier.failures("successor_creation_failed", "the successor was refused"))
            earlier.clear()
        if not (steering and steering.items):
            return None
        if not has_succeeded:
            await self._send_all(steering.failures("response_not_active", "the response has failed"))
            steering.clear()
        elif pending := steering.pending():
            await self._send_all(pending)
        else:
            return request | {"previous_response_id": steering.events.response["id"], "input": [], "generate": True}
        return None

    async def _create(self, request: dict[str, Any]) -> tuple[Steering | None, bool]:
        """Create one response. Returns its steering, if it began, and whether it succeeded."""
        fields, steering = RequestFields(request), None
        stream_fields: dict[str, str] = {}

        def on_start(events: ResponseEvents) -> None:
            nonlocal steering
            steering = self._steerings[events.response["id"]] = Steering(events, stream_fields)
            if len(self._steerings) > MAX_STEERABLE:
                del self._steerings[next(iter(self._steerings))]

        async def emit(events: Iterable[Event]) -> None:
            await self._send_all(event | stream_fields for event in events)
            if steering and time.monotonic() - self._sent_at >= QUIET_SECONDS:
                await self._send(
                    steering.events.event("in_progress", response=steering.events.response) | stream_fields
                )

        try:
            if name := fields.take("stream_id", str):
                stream_fields["stream_id"] = name
            if fields.any("type") != "response.create":
                raise invalid("type", "expected response.create")
            fields.any("stream")
            await wait_for_model(self._backend)
            owner = self._identity.name
            async with model_for(self._backend, owner, request) as generator:
                outcome = await create(self._backend, generator, self._store, owner, fields, emit, on_start)
        except ClientDisconnect:
            raise
        except Exception as error:
            await self._refuse(outcome := ApiError.of(error), **stream_fields)
        if steering:
            steering.events.release()
        return steering, not isinstance(outcome, ApiError)

    async def _steer(self, request: dict[str, Any], size: int) -> None:
        owner = self._identity.name
        try:
            items = await self._services.workers.run_if_large(owner, request, lambda: steered_items(request))
            if not (steering := self._steerings.get(request["previous_response_id"])):
                raise ApiError(400, "response_not_found", "this connection has no such response")
            event = steering.accept(request, items, size, self._services.settings.max_frame)
        except ApiError as error:
            steer = {name: request.get(name) for name in ("previous_response_id", "input")}
            event = steer_failure(steer, error.reported(self._backend.metrics, OPENAI.name, ROUTE))
        with suppress(ValueError):  # it holds a NaN, and cannot be sent back
            await self._send(event)

    async def _refuse(self, error: ApiError, **stream_fields: str) -> None:
        error.reported(self._backend.metrics, OPENAI.name, ROUTE)
        await self._send({"type": "error", "status": error.status, "error": error.fields(), **stream_fields})

    async def _send_all(self, events: Iterable[Event]) -> None:
        for event in events:
            await self._send(event)

    async def _send(self, event: Event) -> None:
        text, self._sent_at = str(JSON.encode(event)), time.monotonic()
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                await self._websocket.send_text(text)
        except (OSError, WebSocketDisconnect, RuntimeError):
            raise ClientDisconnect from None


async def response_socket(websocket: WebSocket) -> None:
    with ExitStack() as quota_slot:
        try:
            identity = await identify(websocket)
            quota_slot.enter_context(backend_of(websocket).services.quota.socket(identity.name))
        except Exception as error:
            failure = ApiError.of(error).reported(backend_of(websocket).metrics, OPENAI.name, ROUTE)
            await websocket.send_denial_response(error_response(failure, OPENAI))
            return
        allow_large_frames(websocket)
        await websocket.accept()
        await ResponseSocket(websocket, identity).run()
