"""What the endpoints work with while the server runs."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import HTTPConnection

from warmchat.api.auth import Auth
from warmchat.api.unknown_fields import UnknownFields
from warmchat.api.waiting_room import WaitingRoom
from warmchat.engine.loop import Engine
from warmchat.metrics import Metrics
from warmchat.serving.model import LoadedModel
from warmchat.sessions.registry import Sessions
from warmchat.sessions.services import Services
from warmchat.settings import Settings


@dataclass
class Backend:
    auth: Auth
    services: Services
    sessions: Sessions
    metrics: Metrics = field(default_factory=Metrics)
    unknown_fields: UnknownFields = field(default_factory=UnknownFields)
    waiting_room: WaitingRoom = field(default_factory=WaitingRoom)
    loading: "asyncio.Task[None]" = field(init=False)  # raises if the model cannot be loaded
    progress: tuple[str, int, int] = ("Starting", 0, 0)  # the load's stage, done and total

    @property
    def settings(self) -> Settings:
        return self.services.settings

    @property
    def model(self) -> LoadedModel:
        """Only once `loaded`."""
        return self.services.generator.model

    @property
    def engine(self) -> Engine:
        """Only once `loaded`."""
        return self.services.generator.engine

    @property
    def loaded(self) -> bool:
        return self.loading.done() and not self.failed

    @property
    def failed(self) -> bool:
        return self.loading.done() and (self.loading.cancelled() or self.loading.exception() is not None)

    def loading_status(self) -> dict[str, Any]:
        stage, done, total = self.progress
        return {"state": "loading", "stage": stage} | ({"done": done, "total": total} if total else {})


def backend_of(connection: HTTPConnection) -> Backend:
    backend: Backend = connection.app.state.backend
    return backend
