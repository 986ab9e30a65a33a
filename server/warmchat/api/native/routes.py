"""The HTTP routes that list, read, rename and delete sessions."""

import functools
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from warmchat.api.auth import BadToken, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.http import PRIVATE, error_response
from warmchat.api.native.download import Download
from warmchat.api.origins import foreign_reason
from warmchat.api.pieces import in_pieces
from warmchat.protocol.codecs import JSON, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import ID_RULE, is_id
from warmchat.protocol.model import Model
from warmchat.sessions.log import transcript_of
from warmchat.store.interface import SessionKey, Stored, StoreUnavailable
from warmchat.workers import is_large

log = logging.getLogger(__name__)

PAGE_SIZE, MAX_PAGE_SIZE = 50, 500
MAX_BODY_BYTES = 16384

Endpoint = Callable[[Request], Awaitable[Response]]


class Rename(Model):
    title: Annotated[str, Field(max_length=200)]


def _not_found(backend: Backend) -> Response:
    return error_response(backend, 404, "not_found", "there is no such session")


def _guarded(handler: Callable[[Request, Backend, str], Awaitable[Response]]) -> Endpoint:
    """Check a request's origin and token, and turn exceptions into error responses."""

    async def respond(request: Request) -> Response:
        backend = backend_of(request)
        if reason := foreign_reason(request, backend.settings, has_auth=backend.auth.required):
            return error_response(backend, 403, "forbidden", reason)
        try:
            return await handler(request, backend, backend.auth.identify(bearer_token(request)).name)
        except BadToken as error:
            return error_response(backend, 401, "unauthorized", str(error))
        except Refusal as refusal:
            return error_response(backend, 400, refusal.code, str(refusal), **refusal.details)
        except ClientDisconnect:
            return error_response(backend, 400, "bad_frame", "the request was cut short")
        except StoreUnavailable as error:
            log.warning("A request was refused: %s", error)
            return error_response(backend, 503, "store_unavailable", "the session store is unavailable: try again")

    @functools.wraps(handler)
    async def endpoint(request: Request) -> Response:
        response = await respond(request)
        response.headers.update(PRIVATE)
        return response

    return endpoint


def _page_size(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 1 <= int(text) <= MAX_PAGE_SIZE):
        raise Refusal("invalid", f"limit: expected a number from 1 to {MAX_PAGE_SIZE}", field="limit")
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
        if len(body := body + piece) > MAX_BODY_BYTES:
            raise Refusal("invalid", f"the body is over {MAX_BODY_BYTES} bytes")
    fields = JSON.decode(body.decode("utf-8-sig", "replace"))
    return Rename.parse(cleaned(fields, backend.settings.max_nesting)).title


def _document(key: SessionKey, stored: Stored) -> dict[str, Any]:
    meta, messages = stored.meta, list(transcript_of(stored).messages.values())
    document = {"id": key.id, "title": stored.title, "created": meta.created, "updated": meta.updated}
    document |= {"model": meta.model, "usage": meta.usage, "head": meta.head, "messages": messages}
    return document | ({"damaged": stored.damaged} if stored.damaged else {})


async def _export(request: Request, backend: Backend, key: SessionKey) -> Response:
    services = backend.services
    async with AsyncExitStack() as download:
        await download.enter_async_context(services.quota.downloads.of(key.owner))
        if await request.is_disconnected():
            raise ClientDisconnect
        if not (stored := await services.store.load(key)):
            return _not_found(backend)
        if not is_large(stored.messages):
            return JSONResponse(_document(key, stored))
        document = await services.workers.run(key.owner, functools.partial(_document, key, stored))
        return Download(in_pieces(document, JSON, services.workers, key.owner), download.pop_all())


@_guarded
async def one_session(request: Request, backend: Backend, owner: str) -> Response:
    key, store = SessionKey(owner, request.path_params["id"]), backend.services.store
    if not is_id(key.id):
        raise Refusal("invalid", f"a session id is {ID_RULE}", field="id")
    if request.method == "DELETE":
        return Response(status_code=204) if await backend.sessions.delete(key) else _not_found(backend)
    if request.method != "PATCH":
        return await _export(request, backend, key)
    await store.rename(key, await _new_title(request, backend))
    summary = await store.summary(key)
    return JSONResponse(asdict(summary)) if summary else _not_found(backend)
