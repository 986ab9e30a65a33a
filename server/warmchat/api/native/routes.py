"""The HTTP routes that list, search, read, change and delete sessions."""

import functools
import math
from contextlib import AsyncExitStack
from typing import Annotated, Any

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from warmchat.api.access import binding_of
from warmchat.api.backend import Backend
from warmchat.api.native.download import Download
from warmchat.api.native.guard import NotFound, guarded, read_body, session_key, summary_fields
from warmchat.api.pieces import in_pieces
from warmchat.assistants.binding import Binding
from warmchat.protocol.codecs import JSON
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import is_id
from warmchat.protocol.metadata import Metadata
from warmchat.protocol.model import Model
from warmchat.sessions.log import transcript_of
from warmchat.sessions.search import Hit, latest, query_words, search
from warmchat.store.interface import SessionKey, Stored, Summary
from warmchat.workers import is_large

PAGE_SIZE, MAX_PAGE_SIZE = 50, 500


class SessionChange(Model):
    title: Annotated[str, Field(max_length=200)] | None = None
    metadata: Metadata | None = None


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


@guarded
async def list_sessions(request: Request, backend: Backend, owner: str) -> Response:
    query = request.query_params
    limit = _page_size(query.get("limit", str(PAGE_SIZE)))
    before = _page_start(query["after"]) if query.get("after") else None
    assistant = binding.name if (binding := binding_of(request)) else None
    if words := query_words(query.get("q", "")):
        hits = await search(backend.services, owner, words, before, limit + 1, assistant)
        found = [_hit_fields(hit) for hit in hits]
    else:
        found = list(map(summary_fields, await latest(backend.services.store, owner, before, limit + 1, assistant)))
    following = f"{found[limit - 1]['updated']!r}~{found[limit - 1]['id']}" if len(found) > limit else None
    return JSONResponse({"sessions": found[:limit], "next": following})


def _hit_fields(hit: Hit) -> dict[str, Any]:
    return summary_fields(hit.summary) | {"snippet": hit.snippet} | ({"message": hit.message} if hit.message else {})


def _document(key: SessionKey, stored: Stored, binding: Binding | None) -> dict[str, Any]:
    meta, messages = stored.meta, list(transcript_of(stored).messages.values())
    document = summary_fields(Summary(key.id, stored.title, meta.created, meta.updated, stored.metadata))
    document |= {"model": meta.model, "usage": meta.usage, "head": meta.head, "messages": messages}
    document |= {"damaged": stored.damaged} if stored.damaged else {}
    return binding.shown(document) if binding else document


async def _summary(backend: Backend, key: SessionKey) -> Response:
    if not (summary := await backend.services.store.summary(key)):
        raise NotFound
    return JSONResponse(summary_fields(summary))


async def _export(request: Request, backend: Backend, key: SessionKey) -> Response:
    services = backend.services
    async with AsyncExitStack() as download:
        await download.enter_async_context(services.quota.downloads.of(key.owner))
        if await request.is_disconnected():
            raise ClientDisconnect
        stored, binding = await services.store.load(key), binding_of(request)
        if not stored or (binding and stored.meta.assistant != binding.name):
            raise NotFound
        if not is_large(stored.messages):
            return JSONResponse(_document(key, stored, binding))
        document = await services.workers.run(key.owner, functools.partial(_document, key, stored, binding))
        return Download(in_pieces(document, JSON, services.workers, key.owner), download.pop_all())


@guarded
async def one_session(request: Request, backend: Backend, owner: str) -> Response:
    key, store = session_key(request, owner), backend.services.store
    if request.method == "DELETE":
        if not await backend.sessions.delete(key):
            raise NotFound
        return Response(status_code=204)
    if request.method != "PATCH":
        return await _export(request, backend, key)
    change = await read_body(request, SessionChange)
    if not change.given():
        raise Refusal("invalid", "title: expected a title, or metadata", field="title")
    if change.title is not None:
        await store.rename(key, change.title)
    if change.metadata is not None:
        await store.set_metadata(key, change.metadata)
    return await _summary(backend, key)


@guarded
async def session_summary(request: Request, backend: Backend, owner: str) -> Response:
    return await _summary(backend, session_key(request, owner))


@guarded
async def identity(request: Request, backend: Backend, owner: str) -> Response:
    return JSONResponse({"identity": owner})
