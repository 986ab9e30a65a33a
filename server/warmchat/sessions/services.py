"""What all of a server's sessions share."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine, Iterable, Sequence
from datetime import date
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from warmchat.cache.disk.files import remove_session
from warmchat.prompt.builder import Prompt
from warmchat.prompt.history import Rule, read_path
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.messages import ImageUrl, Message
from warmchat.protocol.options import Options
from warmchat.serving.generator import Generator
from warmchat.serving.job import Job, build_job, is_quick_to_build
from warmchat.sessions.quota import Quota
from warmchat.sessions.tokenizer_caches import TokenizerCaches
from warmchat.settings import Settings
from warmchat.store.interface import SessionKey, Store
from warmchat.store.journal import Journal

Result = TypeVar("Result")

BUILDS_PER_OWNER = 2  # so that one identity's long pastes cannot take every tokenising thread
FORGET_SECONDS = 5.0


def cache_name(key: SessionKey) -> str:
    return hashlib.sha256(f"{key.id} {key.owner}".encode()).hexdigest()[:32]


class Services:
    generator: Generator  # set once the model has loaded, before any socket is attached

    def __init__(self, settings: Settings, store: Store) -> None:
        self.settings, self.store = settings, store
        self.journal = Journal(store)
        self.quota = Quota(settings)
        self.tokenizer_caches = TokenizerCaches()
        self.quarantine = asyncio.Lock()  # held by the one suspected turn that is being tried alone
        self._tasks: set[asyncio.Task[Any]] = set()
        self.stopping = False  # no turn is taken over any more
        self._stopped = False
        self._builders: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        """Run `work` until it is done or the server stops, whatever becomes of the socket that caused it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._stopped:
            task.cancel()
        return task

    async def stop(self) -> None:
        self._stopped = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def close_generator(self) -> None:
        """Blocks while the engine finishes its step and saves its KV."""
        if hasattr(self, "generator"):
            self.generator.close()

    async def forget(self, key: SessionKey) -> None:
        """Drop a session's KV, also that of other models and from before this one has loaded."""
        self.tokenizer_caches.forget(key.owner)  # a chain's first response has left its text in one
        if hasattr(self, "generator"):
            forgetting = asyncio.wrap_future(self.generator.engine.forget(cache_name(key)))
            await asyncio.wait([forgetting], timeout=FORGET_SECONDS)
        await asyncio.to_thread(remove_session, self.settings.cache_dir, cache_name(key))

    async def build_prompt(
        self,
        owner: str,
        path: Sequence[Message],
        options: Options,
        today: date,
        tokenizer_cache: TokenizerCache,
        rule: Rule = read_path,
    ) -> Prompt:
        prompts = self.generator.model.prompts
        if prompt := prompts.recall(path, options, today, tokenizer_cache, rule):
            return prompt
        return await self._on_worker(owner, partial(prompts.build, path, options, today, tokenizer_cache, rule))

    async def build_job(
        self,
        owner: str,
        path: Sequence[Message],
        options: Options,
        today: date,
        tokenizer_cache: TokenizerCache,
        rule: Rule = read_path,
        *,
        reply: bool = True,
    ) -> Job:
        prompt = await self.build_prompt(owner, path, options, today, tokenizer_cache, rule)
        make = partial(build_job, self.generator.model, prompt, options, reply=reply)
        return make() if is_quick_to_build(options) else await self._on_worker(owner, make)

    async def check_images(
        self, owner: str, images: Iterable[tuple[str, ImageUrl]], tokenizer_cache: TokenizerCache
    ) -> None:
        """Refuse an image that cannot be read by its field, before it is stored and spoils its path."""
        for place, image in images:
            await self._on_worker(
                owner, partial(self.generator.model.prompts.multimodal.open, image, tokenizer_cache, place)
            )

    async def _on_worker(self, owner: str, work: Callable[[], Result]) -> Result:
        async with self._builders.setdefault(owner, asyncio.Semaphore(BUILDS_PER_OWNER)):
            return await asyncio.to_thread(work)
