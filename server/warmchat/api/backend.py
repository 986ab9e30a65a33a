"""What the endpoints work with while the server runs."""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import HTTPConnection

from warmchat.api.auth import Auth
from warmchat.api.origins import OriginCheck
from warmchat.api.waiting_room import WaitingRoom
from warmchat.api.warn_once import UnknownFields
from warmchat.metrics import Metrics
from warmchat.serving.generator import Generator
from warmchat.serving.pool.catalogue import Catalogue
from warmchat.serving.pool.registry import Models
from warmchat.serving.pool.residency import Resident
from warmchat.sessions.registry import Sessions
from warmchat.sessions.services import Services
from warmchat.settings import Settings


@dataclass
class Backend:
    auth: Auth
    origins: OriginCheck
    services: Services
    sessions: Sessions
    catalogue: Catalogue
    unknown_fields: UnknownFields = field(default_factory=UnknownFields)
    waiting_room: WaitingRoom = field(default_factory=WaitingRoom)
    # The default model's first load, which every turn and request waits for.
    first_model: Resident[Generator] = field(init=False)
    loading: "asyncio.Task[None]" = field(init=False)  # raises if that load fails

    @property
    def settings(self) -> Settings:
        return self.services.settings

    @property
    def metrics(self) -> Metrics:
        return self.services.metrics

    @property
    def models(self) -> Models:
        return self.services.models

    @property
    def loaded(self) -> bool:
        return self.loading.done() and not self.failed

    @property
    def failed(self) -> bool:
        return self.loading.done() and (self.loading.cancelled() or self.loading.exception() is not None)


def backend_of(connection: HTTPConnection) -> Backend:
    backend: Backend = connection.app.state.backend
    return backend
