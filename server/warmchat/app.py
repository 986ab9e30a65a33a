"""Wires the parts into an ASGI app."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, WebSocketRoute

from warmchat.api import operations
from warmchat.api.anthropic.routes import anthropic_routes
from warmchat.api.auth import Auth
from warmchat.api.backend import Backend
from warmchat.api.native import history_routes, routes
from warmchat.api.native.socket import session_socket
from warmchat.api.openai.routes import openai_routes
from warmchat.api.origins import allowed_origins
from warmchat.api.page import page_routes
from warmchat.bundled import PAGE
from warmchat.cache.disk.files import remove_other_formats
from warmchat.heap import freeze_libraries
from warmchat.models.progress import Progress
from warmchat.serving.generator import Generator
from warmchat.serving.model import LoadedModel
from warmchat.serving.pool.budget import Share
from warmchat.serving.pool.catalogue import Catalogue
from warmchat.serving.pool.registry import Loader
from warmchat.serving.pool.residency import Claim
from warmchat.sessions.registry import Sessions
from warmchat.sessions.services import Services
from warmchat.settings import Settings
from warmchat.store.interface import Store
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore


def _load_model(settings: Settings, progress: Progress, share: Share | None) -> LoadedModel:
    # Imported late, because torch takes seconds to import and sockets are already waiting.
    from warmchat.serving.load.loading import load_model

    if share and share.is_first:
        freeze_libraries()
    return load_model(settings, progress, share)


async def _open_store(settings: Settings) -> Store:
    if settings.redis_url:
        return await RedisStore.open(settings.redis_url, settings.redis_prefix, settings.lease)
    return await SqliteStore.open(settings.data_dir)


async def _start(backend: Backend, claim: Claim[Generator]) -> None:
    with claim:
        await claim.wait()
    if failure := backend.models.startup_failure:
        raise failure
    backend.sessions.open()
    backend.services.tasks.spawn(backend.catalogue.fetch_configs())


def build_app(settings: Settings, load: Loader) -> Starlette:
    auth = Auth(settings)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as cleanup:
            await asyncio.to_thread(remove_other_formats, settings.cache_dir)
            store = await _open_store(settings)
            cleanup.push_async_callback(store.close)
            services = Services(settings, store, load)
            cleanup.push_async_callback(services.assistants.close)
            services.tasks.spawn(services.assistants.list_tools())
            catalogue = Catalogue(settings, services.models)
            backend = app.state.backend = Backend(auth, services, Sessions(services), catalogue)
            claim = services.models.claim(settings.model)
            backend.first_model, backend.loading = claim.resident, services.tasks.spawn(_start(backend, claim))
            try:
                yield
            finally:
                await backend.sessions.close()

    cors = Middleware(
        CORSMiddleware,
        allow_origins=allowed_origins(settings),
        allow_methods=["GET", "POST", "PATCH", "DELETE"],
        allow_headers=["*"],  # OpenAI's SDK sends many of its own
        allow_private_network=True,
    )
    return Starlette(
        routes=[
            Route("/health", operations.health),
            Route("/ready", operations.ready),
            Route("/metrics", operations.metrics),
            Route("/v1/identity", routes.identity),
            Route("/v1/sessions", routes.list_sessions),
            Route("/v1/sessions/{id}", routes.one_session, methods=["GET", "PATCH", "DELETE"]),
            Route("/v1/sessions/{id}/summary", routes.session_summary),
            Route("/v1/sessions/{id}/fork", history_routes.fork_session, methods=["POST"]),
            Route("/v1/sessions/{id}/messages/{message}", history_routes.one_message, methods=["PATCH", "DELETE"]),
            WebSocketRoute("/v1/sessions/{id:path}", session_socket),
            *openai_routes(),
            *anthropic_routes(),
            *page_routes(PAGE),
        ],
        middleware=[cors],
        lifespan=lifespan,
    )


def create_app(settings: Settings) -> Starlette:
    """The server as an ASGI app. It accepts sockets at once, and loads the model in the background."""
    return build_app(settings, _load_model)
