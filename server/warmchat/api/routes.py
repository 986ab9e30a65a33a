"""The HTTP routes."""

import asyncio
import functools
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Annotated

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from warmchat.api.auth import BadToken, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.origins import foreign_reason
from warmchat.api.scrape import CONTENT_TYPE, Scrape
from warmchat.protocol.codecs import JSON, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import ID_RULE, is_id
from warmchat.protocol.model import Model
from warmchat.runners.interface import fast_parts
from warmchat.sessions.log import transcript_of
from warmchat.store.interface import SessionKey, StoreUnavailable

log = logging.getLogger(__name__)

PAGE_SIZE, LARGEST_PAGE = 50, 500
LARGEST_BODY = 16384
CHECK_SECONDS = 1.0  # a proxy takes a replica that answers /ready late for a frozen one
PRIVATE = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}

Endpoint = Callable[[Request], Awaitable[Response]]


class Rename(Model):
    title: Annotated[str, Field(max_length=200)]


def _error(backend: Backend, status: int, code: str, message: str, **details: object) -> Response:
    backend.metrics.errors.labels("http", code).inc()
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JSONResponse({"code": code, "message": message, **details}, status, headers)


def _not_found(backend: Backend) -> Response:
    return _error(backend, 404, "not_found", "there is no such session")


def _guarded(handler: Callable[[Request, Backend, str], Awaitable[Response]]) -> Endpoint:
    """Check where a request comes from and who makes it, and give errors their shape."""

    async def respond(request: Request) -> Response:
        backend = backend_of(request)
        if reason := foreign_reason(request, backend.services.settings, has_auth=backend.auth.required):
            return _error(backend, 403, "forbidden", reason)
        try:
            return await handler(request, backend, backend.auth.identify(bearer_token(request)).name)
        except BadToken as error:
            return _error(backend, 401, "unauthorized", str(error))
        except Refusal as refusal:
            return _error(backend, 400, refusal.code, str(refusal), **refusal.details)
        except ClientDisconnect:
            return _error(backend, 400, "bad_frame", "the request was cut short")
        except StoreUnavailable as error:
            log.warning("A request was refused: %s", error)
            return _error(backend, 503, "store_unavailable", "the session store is unavailable: try again")

    @functools.wraps(handler)
    async def endpoint(request: Request) -> Response:
        response = await respond(request)
        response.headers.update(PRIVATE)
        return response

    return endpoint


def _page_size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= LARGEST_PAGE):
        raise Refusal("invalid", f"limit: expected a number from 1 to {LARGEST_PAGE}", field="limit")
    return int(text)


def _page_start(text: str) -> tuple[float, str]:
    updated, _, session_id = text.partition("~")
    try:
        if math.isfinite(float(updated)) and is_id(session_id):
            return float(updated), session_id
    except ValueError:
        pass
    raise Refusal("invalid", "after: expected the `next` of an earlier page", field="after")


@_guarded
async def list_sessions(request: Request, backend: Backend, owner: str) -> Response:
    query = request.query_params
    limit = _page_size(query.get("limit", str(PAGE_SIZE)))
    before = _page_start(query["after"]) if query.get("after") else None
    found = await backend.services.store.summaries(owner, before, limit + 1)
    following = f"{found[limit - 1].updated!r}~{found[limit - 1].id}" if len(found) > limit else None
    return JSONResponse({"sessions": [asdict(summary) for summary in found[:limit]], "next": following})


async def _new_title(request: Request, backend: Backend) -> str:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > LARGEST_BODY:
            raise Refusal("invalid", f"the body is over {LARGEST_BODY} bytes")
    fields = JSON.decode(body.decode("utf-8-sig", "replace"))
    return Rename.parse(cleaned(fields, backend.services.settings.max_nesting)).title


@_guarded
async def one_session(request: Request, backend: Backend, owner: str) -> Response:
    key, store = SessionKey(owner, request.path_params["id"]), backend.services.store
    if not is_id(key.id):
        raise Refusal("invalid", f"a session id is {ID_RULE}", field="id")
    if request.method == "DELETE":
        return Response(status_code=204) if await backend.sessions.delete(key) else _not_found(backend)
    if request.method == "PATCH":
        await store.rename(key, await _new_title(request, backend))
    if not (stored := await store.load(key)):
        return _not_found(backend)
    meta = stored.meta
    summary = {"id": key.id, "title": stored.title, "created": meta.created, "updated": meta.updated}
    if request.method == "PATCH":
        return JSONResponse(summary)
    messages = list(transcript_of(stored).messages.values())
    return JSONResponse(summary | {"model": meta.model, "usage": meta.usage, "head": meta.head, "messages": messages})


async def health(request: Request) -> Response:
    backend = backend_of(request)
    if backend.failed or (backend.loaded and not backend.services.generator.engine.healthy):
        return JSONResponse({"state": "failed" if backend.failed else "stuck"}, 503)
    return JSONResponse({"state": "ok"})


async def ready(request: Request) -> Response:
    backend = backend_of(request)
    if not backend.loading.done():
        return JSONResponse(backend.loading_status(), 503)
    if (unhealthy := await health(request)).status_code != 200:
        return unhealthy
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await backend.services.store.check()
    except (StoreUnavailable, TimeoutError):
        return JSONResponse({"state": "store_unavailable"}, 503)
    model = backend.services.generator.model
    runner = model.runner
    details = {
        "runner": runner.name,
        "device": runner.device,
        "precision": runner.precision,
        "fast_parts": fast_parts(runner),
    }
    return JSONResponse({"state": "ready", **details, "context": model.context, "cache_tokens": model.cache.capacity})


async def metrics(request: Request) -> Response:
    backend = backend_of(request)
    if reason := foreign_reason(request, backend.services.settings, has_auth=backend.auth.required):
        return _error(backend, 403, "forbidden", reason)
    return Response(Scrape(backend).text(), headers=PRIVATE, media_type=CONTENT_TYPE)
