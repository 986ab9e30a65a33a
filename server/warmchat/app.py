"""Wires the parts into an ASGI app."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Route, WebSocketRoute

from warmchat.api import operations
from warmchat.api.anthropic.routes import anthropic_routes
from warmchat.api.auth import Auth
from warmchat.api.backend import Backend
from warmchat.api.native import admin_routes, document_route, history_routes, import_route, routes
from warmchat.api.native.socket import session_socket
from warmchat.api.ollama.routes import ollama_routes
from warmchat.api.openai.routes import openai_routes
from warmchat.api.origins import Cors, OriginCheck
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
from warmchat.store.opening import open_store


def _load_model(settings: Settings, progress: Progress, share: Share | None) -> LoadedModel:
    # Imported late, because transformers and torch take seconds to import and sockets are already waiting.
    if settings.engine:
        from warmchat.serving.outside.loading import load_outside_model

        return load_outside_model(settings, progress)
    from warmchat.serving.load.recorded_start import load_recorded

    if share and share.is_first and settings.allow_model:
        importlib.import_module("warmchat.serving.load.loading")  # listing the other models needs its libraries
        freeze_libraries()
    if model := load_recorded(settings, progress, share):
        return model
    from warmchat.serving.load.loading import load_model

    return load_model(settings, progress, share)


async def _start(backend: Backend, claim: Claim[Generator]) -> None:
    with claim:
        await claim.wait()
    if failure := backend.models.startup_failure:
        raise failure
    backend.sessions.open()
    backend.services.tasks.spawn(backend.catalogue.fetch_configs())


def build_app(settings: Settings, load: Loader) -> Starlette:
    auth = Auth(settings)
    origins = OriginCheck(settings, has_auth=auth.required)
    admin_routes.check_admins(settings, has_auth=auth.required)

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        async with AsyncExitStack() as cleanup:
            await asyncio.to_thread(remove_other_formats, settings.cache_dir)
            store = await open_store(settings)
            cleanup.push_async_callback(store.close)
            services = Services(settings, store, load)
            cleanup.push_async_callback(services.assistants.close)
            services.tasks.spawn(services.assistants.list_tools())
            catalogue = Catalogue(settings, services.models)
            backend = app.state.backend = Backend(auth, origins, services, Sessions(services), catalogue)
            claim = services.models.claim(settings.model)
            backend.first_model, backend.loading = claim.resident, services.tasks.spawn(_start(backend, claim))
            try:
                yield
            finally:
                await backend.sessions.close()

    return Starlette(
        routes=[
            Route("/health", operations.health),
            Route("/ready", operations.ready),
            Route("/metrics", operations.metrics),
            Route("/v1/identity", routes.identity),
            Route("/v1/usage", admin_routes.own_usage),
            Route("/v1/admin/usage", admin_routes.all_usage),
            Route("/v1/admin/identity", admin_routes.delete_identity, methods=["DELETE"]),
            Route("/v1/documents", document_route.read_document, methods=["POST"]),
            Route("/v1/sessions", routes.list_sessions),
            Route("/v1/sessions/{id}", routes.one_session, methods=["GET", "PATCH", "DELETE"]),
            Route("/v1/sessions/{id}/summary", routes.session_summary),
            Route("/v1/sessions/{id}/fork", history_routes.fork_session, methods=["POST"]),
            Route("/v1/sessions/{id}/import", import_route.import_session, methods=["POST"]),
            Route("/v1/sessions/{id}/messages/{message}", history_routes.one_message, methods=["PATCH", "DELETE"]),
            WebSocketRoute("/v1/sessions/{id:path}", session_socket),
            *openai_routes(),
            *anthropic_routes(),
            *ollama_routes(),
            *page_routes(PAGE),
        ],
        middleware=[Middleware(Cors, origins)],
        lifespan=lifespan,
    )


def create_app(settings: Settings) -> Starlette:
    """The server as an ASGI app. It accepts sockets at once, and loads the model in the background."""
    return build_app(settings, _load_model)
