"""The HTTP route that makes a session from an exported one."""

import asyncio
from functools import partial

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from warmchat.api.backend import Backend
from warmchat.api.http import STALLED_SECONDS, error_response
from warmchat.api.native.exported_session import read_export
from warmchat.api.native.guard import guarded, session_key, summary_fields
from warmchat.protocol.errors import Refusal
from warmchat.store.interface import Summary
from warmchat.store.whole_session import create_session

BODY_FACTOR = 2  # an indented export is larger than the session that it holds


async def _read(request: Request, max_bytes: int) -> bytearray:
    body, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), STALLED_SECONDS):
            body += piece
            if len(body) > max_bytes:
                raise Refusal("invalid", f"the body is over {max_bytes} bytes (twice --max-session)")
    except TimeoutError:
        raise ClientDisconnect from None
    return body


@guarded
async def import_session(request: Request, backend: Backend, owner: str) -> Response:
    key, services = session_key(request, owner), backend.services
    async with services.quota.downloads.of(owner):  # fewer slots than for uploads, as it can be as large as an export
        body = await _read(request, BODY_FACTOR * backend.settings.max_session)
        read = partial(read_export, body, key, backend.settings, services.models.allowed)
        session, missing_models = await services.workers.run(owner, read)
        if not await create_session(services.store, services.journal, session):
            return error_response(backend, 409, "exists", "id: there is a session with this id already", field="id")
    summary = Summary(key.id, session.title, session.meta.created, session.meta.updated, session.metadata)
    return JSONResponse(summary_fields(summary) | ({"missing_models": missing_models} if missing_models else {}), 201)
