"""All of a server's models: loads each when it is first claimed, and keeps those that the memory budget holds."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from warmchat.engine.device_lock import DeviceLock
from warmchat.errors import StartupError
from warmchat.metrics import Metrics
from warmchat.models.progress import Progress
from warmchat.protocol.errors import Refusal, bad_option
from warmchat.serving.embedder import Embedder, load_embedder
from warmchat.serving.generator import Generator
from warmchat.serving.model import LoadedModel, ModelFacts
from warmchat.serving.pool.allowed import AllowedModels
from warmchat.serving.pool.budget import MemoryBudget, NoIdleModel, Share
from warmchat.serving.pool.residency import Abandoned, Claim, Resident, ServiceT
from warmchat.settings import Settings
from warmchat.workers import Workers, on_daemon_thread

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Loader = Callable[[Settings, Progress, Share | None], LoadedModel]

# These flags and default options hold names, token ids or text that mean something only to `--model`.
DEFAULT_MODELS_FLAGS: dict[str, Any] = {"revision": None, "chat_template": None, "soft_prompt": []}
DEFAULT_MODELS_OPTIONS = ("soft_prompt", "logit_bias", "stop_token_ids")


class ModelNotLoaded(Exception):
    """The model must load first. The caller should release its locks, claim the model, wait, and try again."""

    def __init__(self, name: str) -> None:
        self.name = name


class Models:
    """Use it on the event loop. Every name that it is given must be `allowed`."""

    def __init__(self, settings: Settings, load: Loader, metrics: Metrics, workers: Workers) -> None:
        self._settings, self._load, self._metrics, self._workers = settings, load, metrics, workers
        self.allowed = AllowedModels(settings)
        self.budget = MemoryBudget(settings.model_memory)
        self.facts: dict[str, ModelFacts] = {}  # of each chat model that has ever loaded
        self.startup_failure: Exception | None = None  # of the first load
        self._device = DeviceLock()
        self._chat: dict[str, Resident[Generator]] = {}
        self._embedding: dict[str, Resident[Embedder]] = {}
        self._attached: set[str] = set()
        self._loads: set[asyncio.Task[None]] = set()

    @property
    def default(self) -> ModelFacts:
        """The facts of `--model`. They exist once the first load has succeeded."""
        return self.facts[self.allowed.default]

    @property
    def generators(self) -> list[Generator]:
        """The generators of all loaded chat models, including those that are about to be unloaded."""
        residents = dict.fromkeys([*self._chat.values(), *self.budget.residents])
        return [each.service for each in residents if isinstance(each.service, Generator)]

    @property
    def healthy(self) -> bool:
        return all(generator.healthy for generator in self.generators)

    def is_loaded(self, name: str) -> bool:
        return any(_is_open(residents.get(name)) for residents in (self._chat, self._embedding))

    def memory_of(self, name: str) -> int:
        """A loaded model's part of the budget, in bytes."""
        return next((each.memory for each in self.budget.residents if each.name == name), 0)

    def claim(self, name: str, *, is_needed: bool = True) -> Claim[Generator]:
        """Claim a chat model, and start loading it if need be. Without `is_needed`, that unloads only idle models."""
        return self._claim(self._chat, name, self._load, self._start_generator, is_needed)

    def claim_embedder(self, name: str) -> Claim[Embedder]:
        start = partial(Embedder, device=self._device, workers=self._workers, metrics=self._metrics, name=name)
        return self._claim(self._embedding, name, load_embedder, start, is_needed=True)

    def claim_loaded(self, name: str, earlier: Claim[Generator] | None = None) -> Claim[Generator]:
        """Claim a model that is loaded, or raise `ModelNotLoaded`.

        A draining model counts as loaded only for a caller that still holds an `earlier` claim on it.
        """
        if earlier and earlier.resident.name == name and earlier.resident.claims and earlier.resident.service:
            return Claim(earlier.resident, since=earlier.since)
        if not _is_open(self._chat.get(name)):
            raise ModelNotLoaded(name)
        return Claim(self._chat[name])

    def set_attached(self, session: str, attached: bool) -> None:
        """Tell the engines whether the session has a socket, and so is likely to send another turn."""
        (self._attached.add if attached else self._attached.discard)(session)
        for generator in self.generators:
            generator.engine.set_attached(session, attached)

    async def close(self) -> None:
        """Cancel the loads, and wait while the engines finish their steps and save their KV."""
        residents: list[Resident[Any]] = [*self._chat.values(), *self._embedding.values()]
        for resident in residents:
            resident.is_leaving = True
        for load in self._loads:
            load.cancel()
        await asyncio.gather(*(asyncio.to_thread(generator.close) for generator in self.generators))
        await self.budget.wait_for_unloading()

    def _claim(
        self,
        residents: dict[str, Resident[ServiceT]],
        name: str,
        load: Callable[[Settings, Progress, Share | None], Result],
        start: Callable[[Result], ServiceT],
        is_needed: bool,
    ) -> Claim[ServiceT]:
        def find_or_load() -> Resident[ServiceT]:
            if name not in residents or residents[name].is_leaving:
                residents[name] = Resident(name, self.budget.note_change)
                loading = asyncio.create_task(self._run_load(residents, residents[name], load, start))
                self._loads.add(loading)
                loading.add_done_callback(self._loads.discard)
            return residents[name]

        resident = find_or_load()
        return Claim(resident.queue(find_or_load) if resident.is_draining else resident, is_needed=is_needed)

    async def _run_load(
        self,
        residents: dict[str, Resident[ServiceT]],
        resident: Resident[ServiceT],
        load: Callable[[Settings, Progress, Share | None], Result],
        start: Callable[[Result], ServiceT],
    ) -> None:
        name, is_first = resident.name, not self.facts
        try:
            work = partial(load, self._settings_for(name), resident.report_progress, self._share_for(resident))
            resident.service = start(await on_daemon_thread(work))
        except Exception as error:
            resident.failure, resident.is_leaving = _refusal(name, error, is_logged=not is_first), True
            if is_first:
                self.startup_failure = error
            if residents.get(name) is resident:
                del residents[name]
        else:
            if not is_first:
                log.info("A model was loaded", extra={"model": name})
        resident.settled.set_result(None)
        if resident.is_leaving:
            await self.budget.unload(resident)
        self.budget.end_load(resident)

    def _start_generator(self, model: LoadedModel) -> Generator:
        metrics = self._metrics.of(model.name)
        generator = Generator(model, metrics, self._workers, self._settings.max_backlog, self._device)
        self.facts[model.name] = model.facts()
        for session in self._attached:
            generator.engine.set_attached(session, True)
        if not self._settings.no_read_ahead:
            generator.prefetch_system_prompt()
        return generator

    def _settings_for(self, name: str) -> Settings:
        if name == self.allowed.default:
            return self._settings
        options = self._settings.default_options.model_copy(update=dict.fromkeys(DEFAULT_MODELS_OPTIONS))
        own = {
            "model": name,
            "default_options": options,
            "draft_model": "none" if self._settings.draft_model == "none" else "auto",
        }
        return self._settings.model_copy(update=DEFAULT_MODELS_FLAGS | own)

    def _share_for(self, resident: Resident[Any]) -> Share | None:
        if not (self._settings.allow_model or self._settings.model_memory):
            return None
        loop = asyncio.get_running_loop()
        return Share(
            total=self.budget.total,
            reserve=lambda size: asyncio.run_coroutine_threadsafe(self.budget.reserve(resident, size), loop).result(),
            spare=self.budget.spare,
            device=self._device,
            is_allowed=self.allowed.__contains__,
            is_default=resident.name == self.allowed.default,
            is_first=not self.facts,
        )


def _is_open(resident: Resident[Any] | None) -> bool:
    return resident is not None and resident.service is not None and not (resident.is_leaving or resident.is_draining)


def _refusal(name: str, error: Exception, *, is_logged: bool) -> Refusal:
    if isinstance(error, NoIdleModel | Abandoned):
        return bad_option("overloaded", "model", "other models' replies fill the memory, so it loads with a turn")
    is_explained = isinstance(error, StartupError)
    if is_logged:
        log.warning("A model could not be loaded: %s", error, extra={"model": name}, exc_info=not is_explained)
    cause = str(error) if is_explained else f"{name} could not be loaded; the server's log has the cause"
    return bad_option("model_unavailable", "model", cause)
