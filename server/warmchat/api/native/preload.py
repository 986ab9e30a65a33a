"""Loads the model that a socket's `prepare` names, and tells that socket how it goes."""

import asyncio
from collections.abc import Callable

from warmchat.api.backend import Backend
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Prepare
from warmchat.serving.generator import Generator
from warmchat.serving.pool.residency import Claim


class Preload:
    def __init__(self, backend: Backend, push: Callable[[Frame], None]) -> None:
        self._backend, self._push = backend, push
        self._name: str | None = None  # of the load that is under way, or that has failed
        self._task: asyncio.Task[None] | None = None

    def prepare(self, frame: Prepare, on_loaded: Callable[[], None]) -> None:
        """Raises `Refusal`. A frame with no input asks only for the model, so it is always answered."""
        if frame.options.model is None:
            return
        models = self._backend.models
        name = models.allowed.resolve(frame.options.model)
        is_loading = self._task is not None and not self._task.done()
        if name == self._name and (is_loading or not frame.is_empty):  # a failed load is not tried at every key
            return
        if frame.is_empty or not models.is_loaded(name):
            claim = models.claim(name, is_needed=False)
            self.stop()
            self._name, self._task = name, asyncio.create_task(self._follow(claim, on_loaded))
            self._task.add_done_callback(claim.__exit__)

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def send_models(self) -> None:
        self._push({"type": "models", "models": await self._backend.catalogue.choices()})

    async def _follow(self, claim: Claim[Generator], on_loaded: Callable[[], None]) -> None:
        had_to_load = not claim.resident.settled.done()
        await claim.wait(lambda status: self._push({"type": "status", **status}))
        try:
            claim.check()
        except Refusal as refusal:
            self._push(refusal.frame() | {"model": claim.resident.name})
            return
        if had_to_load:
            on_loaded()
        await self.send_models()
        self._name = None
