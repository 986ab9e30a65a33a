"""The HTTP routes that report usage, and that delete an identity."""

import asyncio
from datetime import date
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmchat.api.backend import Backend
from warmchat.api.http import error_response
from warmchat.api.native.guard import guarded
from warmchat.errors import StartupError
from warmchat.protocol.errors import Refusal
from warmchat.settings import Settings

PAGE_SIZE = 100  # identities


def check_admins(settings: Settings, *, has_auth: bool) -> None:
    if settings.admin and not has_auth:
        raise StartupError("--admin needs API keys or JWT verification, as otherwise every client is the same identity")


def _forbidden(backend: Backend) -> Response:
    return error_response(backend, 403, "forbidden", "this route is only for administrators (--admin)")


def _since(request: Request) -> str:
    try:
        return date.fromisoformat(text).isoformat() if (text := request.query_params.get("since")) else ""
    except ValueError:
        raise Refusal("invalid", "since: expected a date such as 2026-01-31", field="since") from None


async def _usage_of(backend: Backend, owner: str, since: str) -> dict[str, Any]:
    return {"identity": owner, "days": [day._asdict() for day in await backend.services.store.usage(owner, since)]}


@guarded
async def own_usage(request: Request, backend: Backend, owner: str) -> Response:
    return JSONResponse(await _usage_of(backend, owner, _since(request)))


@guarded
async def all_usage(request: Request, backend: Backend, owner: str) -> Response:
    if owner not in backend.settings.admin:
        return _forbidden(backend)
    since = _since(request)
    names = await backend.services.store.usage_owners(request.query_params.get("after"), PAGE_SIZE + 1)
    identities = [await _usage_of(backend, name, since) for name in names[:PAGE_SIZE]]
    page = {"identities": identities, "next": names[PAGE_SIZE - 1] if len(names) > PAGE_SIZE else None}
    return await asyncio.to_thread(JSONResponse, page)


@guarded
async def delete_identity(request: Request, backend: Backend, owner: str) -> Response:
    """The name is in the query, because clients and proxies rewrite a path that has `..` or `//` in it."""
    if owner not in backend.settings.admin:
        return _forbidden(backend)
    names = request.query_params.getlist("name")
    if len(names) != 1 or not names[0]:
        raise Refusal("invalid", "name: expected the name of one identity", field="name")
    return JSONResponse({"identity": names[0], "sessions": await backend.sessions.delete_identity(names[0])})
