"""One replica's life: it loads before it takes traffic, answers for its engine, and hands over when it is stopped."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

import ray
from ray import serve
from rich.console import Console
from starlette.applications import Starlette
from starlette.routing import Router
from starlette.types import ASGIApp

from warmchat.api.backend import Backend
from warmchat.heap import freeze_libraries
from warmchat.logs import start_logging
from warmchat.ray_serve.configuring import replica_settings
from warmchat.ray_serve.draining import Drainable
from warmchat.ray_serve.internals import is_stopping, proxy_host
from warmchat.serve import STOP_SECONDS
from warmchat.settings import Settings

WATCH_SECONDS = 0.1

Creator = Callable[[Settings], Starlette]


class Replica:
    async def __init__(self, arguments: dict[str, Any], create: Creator) -> None:  # type: ignore[misc]
        """Serve routes nothing here until this returns, and shows what it raises in `serve status`."""
        self._cleanup = AsyncExitStack()
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)  # type: ignore[no-untyped-call]
        settings = replica_settings(arguments, os.environ, await asyncio.to_thread(proxy_host), cpus)
        start_logging(settings.log_format, Console(stderr=True))
        app = create(settings)
        async with AsyncExitStack() as cleanup:
            await cleanup.enter_async_context(app.router.lifespan_context(app))
            self._backend: Backend = app.state.backend
            await self._backend.loading
            self._cleanup = cleanup.pop_all()
        if not settings.allow_model:  # otherwise it was done before the load
            freeze_libraries()
        self._app = Drainable(app, STOP_SECONDS)
        self._watcher = asyncio.create_task(self._drain_when_stopping())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return Router(default=self._app)  # which answers Serve's lifespan events, as the app's own has begun

    async def check_health(self) -> None:
        """Redis is not asked: its outage would restart every replica, and cure none."""
        if not self._backend.models.healthy:
            raise RuntimeError("the engine is stuck, or has lost its device")
        if self._watcher.done():
            self._watcher.result()

    async def _drain_when_stopping(self) -> None:
        while not is_stopping():
            await asyncio.sleep(WATCH_SECONDS)
        self._app.drain()

    async def __del__(self) -> None:
        await self._cleanup.aclose()


def bind(arguments: dict[str, Any], create: Creator) -> serve.Application:
    return serve.deployment(name="replica")(serve.ingress()(Replica)).bind(arguments, create)
