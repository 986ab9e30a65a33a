"""Handles one HTTP request: authentication, the body, a whole or streamed response, and cancellation on disconnect."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmchat.api.access import caller_of
from warmchat.api.auth import Identity, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.common.errors import ApiError, renaming_fields
from warmchat.api.http import PRIVATE, STALLED_SECONDS
from warmchat.api.pieces import in_pieces
from warmchat.protocol.codecs import JSON, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.serving.generator import Generator
from warmchat.serving.pool.residency import Claim, ServiceT
from warmchat.settings import Settings
from warmchat.workers import LARGE, is_large

Result = TypeVar("Result")

QUIET_SECONDS = 10.0  # a stream is then sent something, or proxies and clients would time out
STREAM_HEADERS = PRIVATE | {"X-Accel-Buffering": "no"}


def _sse(event: dict[str, Any]) -> str:
    """It is named after its type, if it has one."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {JSON.encode(event)!s}\n\n"


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str  # in metrics
    error_body: Callable[[ApiError], dict[str, Any]]
    keep_alive: str  # as it is written into a stream, like the next
    end_of_stream: str
    framed: Callable[[dict[str, Any]], str] = _sse
    stream_type: str = "text/event-stream; charset=utf-8"


async def identify(connection: HTTPConnection) -> Identity:
    if foreign := backend_of(connection).origins.refusal(connection.headers):
        raise ApiError(403, "forbidden", foreign.message)
    return await caller_of(connection, bearer_token(connection) or connection.headers.get("x-api-key"))


async def decoded(data: bytes | str, backend: Backend, owner: str) -> dict[str, Any]:
    return await backend.services.workers.run_if_large(owner, data, partial(_decode, data, backend.settings))


def _decode(data: bytes | str, settings: Settings) -> dict[str, Any]:
    if len(data) > settings.max_frame:
        raise ApiError(413, "request_too_large", f"the request is over {settings.max_frame} bytes (--max-frame)")
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Refusal("bad_frame", "the request is not UTF-8") from None
    if not text.lstrip().startswith("{"):
        raise Refusal("bad_frame", "the request is not a JSON object")
    return cleaned(JSON.decode(text, settings.max_frame_values), settings.max_nesting, text)


def error_response(error: ApiError, dialect: Dialect) -> Response:
    headers = PRIVATE | ({"WWW-Authenticate": "Bearer"} if error.status == 401 else {})
    return Response(JSON.encode(dialect.error_body(error)), error.status, headers, "application/json")


async def wait_for_model(backend: Backend) -> None:
    if not backend.loading.done():
        await asyncio.wait([backend.loading])
    if backend.failed:
        raise ApiError(503, "server_error", "the model could not be loaded")


async def waited_for(claim: Claim[ServiceT]) -> ServiceT:
    await claim.wait()
    with renaming_fields({"options.model": "model"}):
        return claim.service


@asynccontextmanager
async def model_for(backend: Backend, owner: str, body: dict[str, Any]) -> AsyncIterator[Generator]:
    """Load the model that a request names, and keep it for the block."""
    name = backend.models.allowed.or_default(body.get("model"))
    with ExitStack() as held:
        with nullcontext() if backend.models.is_loaded(name) else backend.services.quota.request(owner):
            generator = await waited_for(held.enter_context(backend.models.claim(name)))
        yield generator


async def _read_past(size: int, pieces: AsyncIterator[bytes]) -> bytearray:
    """Read to the end, or until there are more than `size` bytes."""
    data = bytearray()
    try:
        while len(data) <= size:
            async with asyncio.timeout(STALLED_SECONDS):
                data += await anext(pieces)
    except TimeoutError:
        raise ApiError(408, "request_timeout", f"the request's body stalled for {STALLED_SECONDS:g} s") from None
    except StopAsyncIteration:
        pass
    return data


class ApiCall:
    def __init__(self, request: Request, send: Send, dialect: Dialect) -> None:
        self.request, self._send, self._dialect = request, send, dialect
        self.backend = backend_of(request)
        self.route: str = request.scope["route"].path  # for logs, as it has none of the client's text
        self.owner = ""
        self.body: dict[str, Any] = {}
        self.is_streaming = False
        self._written_at = time.monotonic()

    @property
    def system_is_fixed(self) -> bool:
        return self.backend.settings.has_system_prompt(self.body.get("model"))

    async def event(self, event: dict[str, Any]) -> None:
        await self.events([event])

    async def events(self, events: Iterable[dict[str, Any]]) -> None:
        text = "".join(map(self._dialect.framed, events))
        await (self.write(text) if text else self.keep_alive())

    async def keep_alive(self) -> None:
        """Call it for each update that has nothing to send."""
        if time.monotonic() - self._written_at >= QUIET_SECONDS:
            await self.write(self._dialect.keep_alive)

    async def write(self, text: str, *, more: bool = True) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            named = STREAM_HEADERS | {"Content-Type": self._dialect.stream_type}
            headers = [(name.lower().encode(), value.encode()) for name, value in named.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self._written_at = time.monotonic()
        # Escape the Unicode line separators, at which some SSE clients split lines.
        text = text.replace("\x85", "\\u0085").replace("\u2028", "\\u2028").replace("\u2029", "\\u2029")
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except OSError:
            raise ClientDisconnect from None

    async def read(self) -> None:
        self.owner = (await identify(self.request)).name
        pieces = self.request.stream()
        data = await _read_past(LARGE, pieces)
        async with self.backend.services.quota.uploads.of(self.owner) if len(data) > LARGE else nullcontext():
            data += await _read_past(self.backend.settings.max_frame - len(data), pieces)
            if self.request.method == "POST":
                self.body = await decoded(bytes(data), self.backend, self.owner)

    async def parsed(self, parse: Callable[[], Result]) -> Result:
        """Run something that goes through the whole body."""
        return await self.backend.services.workers.run_if_large(self.owner, self.body, parse)

    async def encoded(self, body: dict[str, Any]) -> str | bytes:
        if not is_large(body):
            return JSON.encode(body)
        return b"".join([piece async for piece in in_pieces(body, JSON, self.backend.services.workers, self.owner)])


Handler = Callable[[ApiCall], Awaitable[dict[str, Any] | None]]  # returns the body, or None if it streamed


def with_model(handler: Callable[[ApiCall, Generator], Awaitable[dict[str, Any] | None]]) -> Handler:
    async def handle(api_call: ApiCall) -> dict[str, Any] | None:
        async with model_for(api_call.backend, api_call.owner, api_call.body) as generator:
            return await handler(api_call, generator)

    return handle


class Endpoint:
    """A raw ASGI app, because Starlette's streaming notices a disconnect only when it next has something to send."""

    def __init__(self, handler: Handler, dialect: Dialect) -> None:
        self._handler, self._dialect = handler, dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        dialect = self._dialect
        api_call = ApiCall(Request(scope, receive), send, dialect)
        with suppress(ClientDisconnect):
            try:
                await api_call.read()
                body = await self._run_until_disconnect(api_call, receive)
            except ClientDisconnect:
                raise
            except Exception as error:
                failure = ApiError.of(error).reported(api_call.backend.metrics, dialect.name, api_call.route)
                if not api_call.is_streaming:
                    await error_response(failure, dialect)(scope, receive, send)
                    return
                await api_call.event(dialect.error_body(failure))
            if api_call.is_streaming:
                await api_call.write(dialect.end_of_stream, more=False)
            else:
                await Response(await api_call.encoded(body or {}), 200, PRIVATE, "application/json")(
                    scope, receive, send
                )

    async def _run_until_disconnect(self, api_call: ApiCall, receive: Receive) -> dict[str, Any] | None:
        async def work() -> dict[str, Any] | None:
            await wait_for_model(api_call.backend)
            return await self._handler(api_call)

        working, disconnect = asyncio.create_task(work()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not working.done():
                raise ClientDisconnect
            return working.result()
        finally:
            working.cancel()
            disconnect.cancel()
            del working  # with its exception's traceback it would form a cycle, which keeps the body in memory
