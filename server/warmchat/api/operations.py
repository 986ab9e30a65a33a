"""The routes for proxies and monitoring: `/health`, `/ready` and `/metrics`."""

import asyncio

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmchat.api.backend import backend_of
from warmchat.api.http import PRIVATE, error_response
from warmchat.api.scrape import CONTENT_TYPE, Scrape
from warmchat.store.interface import StoreUnavailable

CHECK_SECONDS = 1.0  # answer /ready in time even if the store hangs, or a proxy takes the replica for frozen


async def health(request: Request) -> Response:
    backend = backend_of(request)
    if backend.failed or not backend.models.healthy:
        return JSONResponse({"state": "failed" if backend.failed else "stuck"}, 503)
    return JSONResponse({"state": "ok"})


async def ready(request: Request) -> Response:
    backend = backend_of(request)
    if not backend.loading.done():
        return JSONResponse(
            {name: value for name, value in backend.first_model.status().items() if name != "model"}, 503
        )
    if (unhealthy := await health(request)).status_code != 200:
        return unhealthy
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            await backend.services.store.check()
    except (StoreUnavailable, TimeoutError):
        return JSONResponse({"state": "store_unavailable"}, 503)
    return JSONResponse({"state": "ready", **backend.models.default.running})


async def metrics(request: Request) -> Response:
    backend = backend_of(request)
    if foreign := backend.origins.refusal(request.headers):
        return error_response(backend, 403, "forbidden", foreign.message)
    return Response(Scrape(backend).text(), headers=PRIVATE, media_type=CONTENT_TYPE)
