"""Lists the models that clients can choose: those that the flags name, and those on disk that a pattern matches."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from warmchat.errors import StartupError, first_line
from warmchat.protocol.events import ModelChoice
from warmchat.serving.load.contexts import Contexts
from warmchat.serving.pool.details import Details, has_reasoning, read_details
from warmchat.serving.pool.registry import Models
from warmchat.settings import Settings
from warmchat.workers import on_daemon_thread

if TYPE_CHECKING:
    from warmchat.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

FRESH_SECONDS = 2.0  # how long a scan of the disk is reused


@dataclass(frozen=True)
class Description:
    """What a model's files say of it."""

    context: int | None = None
    images: bool = False
    is_embedding: bool = False
    is_downloaded: bool = False


class Catalogue:
    """Use it on the event loop, and only after the first load: a scan needs torch, which that load is importing."""

    def __init__(self, settings: Settings, models: Models) -> None:
        self._settings, self._models, self._allowed = settings, models, models.allowed
        self._described: dict[str, Description] = {}
        self._details: dict[str, Details] = {}
        self._reasons: dict[str, bool] = {}
        self._listed: list[str] = []
        self._scanned_at = -FRESH_SECONDS
        self._scanning = asyncio.Lock()

    async def choices(self, *, embedding: bool = False) -> list[ModelChoice]:
        """The chat models with the default first, or the embedding models."""
        async with self._scanning:
            if self._settings.allow_model and time.monotonic() >= self._scanned_at + FRESH_SECONDS:
                self._listed = await asyncio.to_thread(self._scan)
                self._scanned_at = time.monotonic()
        names = dict.fromkeys([*self._allowed.names, *self._listed, *self._models.facts])
        return [self.choice(name) for name in names if self._description(name).is_embedding == embedding]

    def choice(self, name: str) -> ModelChoice:
        described = self._description(name)
        return ModelChoice(
            name=name,
            context=described.context,
            images=described.images,
            loaded=self._models.is_loaded(name),
            downloaded=described.is_downloaded,
        )

    async def fetch_configs(self) -> None:
        """Learn the context of each named model that is not downloaded."""
        for name in self._allowed.names[1:]:
            try:
                await on_daemon_thread(partial(self._fetch_config, name))
            except StartupError as error:
                log.warning("--allow-model: %s", first_line(error))

    async def is_embedding(self, name: str) -> bool:
        """Of an allowed model, whose config is downloaded if need be. Raises `StartupError`."""
        if name not in self._described and name not in self._models.facts:
            await on_daemon_thread(partial(self._fetch_config, name))
        return self._description(name).is_embedding

    async def details(self, name: str) -> Details:
        """They are empty until the model has been downloaded."""
        if (facts := self._models.facts.get(name)) and facts.details:
            return facts.details
        if name not in self._details and (details := await asyncio.to_thread(read_details, name)):
            self._details[name] = details
        return self._details.get(name, Details())

    async def reasons(self, name: str) -> bool:
        """Whether a chat model's template has reasoning. False until the model has been downloaded."""
        if facts := self._models.facts.get(name):
            return facts.reasons
        if name not in self._reasons and (await self.details(name)).size:
            self._reasons[name] = await asyncio.to_thread(has_reasoning, name)
        return self._reasons.get(name, False)

    def _description(self, name: str) -> Description:
        if facts := self._models.facts.get(name):
            return Description(facts.context, facts.images, is_downloaded=True)
        return self._described.get(name, Description())

    def _scan(self) -> list[str]:
        from warmchat.models.files import locate, on_disk

        found = []
        if patterns := self._allowed.patterns:
            found = [*on_disk.downloaded_names(), *(name for each in patterns for name in on_disk.local_names(each))]
        listed = []
        for name in [*self._allowed.names[1:], *filter(self._allowed.__contains__, found)]:
            with suppress(StartupError):  # it is not a model, or not all here
                if not self._description(name).is_downloaded:
                    if not (checkpoint := locate.open_downloaded(name)):
                        continue
                    self._described[name] = replace(self._describe(checkpoint), is_downloaded=True)
                listed.append(name)
        return listed

    def _fetch_config(self, name: str) -> None:
        from warmchat.models.files import locate

        if checkpoint := locate.fetch_config(name):
            self._described.setdefault(name, self._describe(checkpoint))

    def _describe(self, checkpoint: "Checkpoint") -> Description:
        from warmchat.models.files.sentence_modules import is_embedding_model, read_modules
        from warmchat.runners.hf.vision.finding import may_take_images

        if is_embedding_model(checkpoint):
            return Description(read_modules(checkpoint).max_tokens or checkpoint.context, is_embedding=True)
        if not checkpoint.can_generate:
            raise StartupError(f"{checkpoint.name} is not a language model that can generate")
        images = self._settings.image_tokens != 0 and may_take_images(checkpoint)
        return Description(Contexts.of(checkpoint).choose(self._settings.context, is_limit=True), images)
