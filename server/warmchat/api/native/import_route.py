"""The HTTP route that makes a session from an exported one."""

from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmchat.api.backend import Backend
from warmchat.api.http import error_response
from warmchat.api.native.exported_session import read_export
from warmchat.api.native.guard import guarded, read_large_body, session_key, summary_fields
from warmchat.store.interface import Summary
from warmchat.store.whole_session import create_session

BODY_FACTOR = 2  # an indented export is larger than the session that it holds


@guarded
async def import_session(request: Request, backend: Backend, owner: str) -> Response:
    key, services = session_key(request, owner), backend.services
    async with services.quota.downloads.of(owner):  # fewer slots than for uploads, as it can be as large as an export
        body = await read_large_body(request, BODY_FACTOR * backend.settings.max_session, "twice --max-session")
        read = partial(read_export, body, key, backend.settings, services.models.allowed)
        session, missing_models = await services.workers.run(owner, read)
        if not await create_session(services.store, services.journal, session):
            return error_response(backend, 409, "exists", "id: there is a session with this id already", field="id")
    summary = Summary(key.id, session.title, session.meta.created, session.meta.updated, session.metadata)
    return JSONResponse(summary_fields(summary) | ({"missing_models": missing_models} if missing_models else {}), 201)
