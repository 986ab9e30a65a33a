"""Builds prompts and jobs on worker threads, so that tokenising and compiling never block the event loop."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import date
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from warmchat.prompt.builder import Prompt
from warmchat.prompt.history import HistoryRule, native_history
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.messages import ImageUrl, Message
from warmchat.protocol.options import Options
from warmchat.serving.job import Job, build_job, is_quick_to_build
from warmchat.serving.model import LoadedModel

Result = TypeVar("Result")

MAX_WORKERS_PER_OWNER = 2  # so that one identity's long pastes cannot take every worker thread


class InputProcessor:
    """Use it on the event loop. Every method may raise `Refusal`."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._prompts = model.prompts
        self._multimodal = model.prompts.multimodal
        self._worker_limits: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def build_prompt(
        self,
        owner: str,
        path: Sequence[Message],
        options: Options,
        today: date,
        cache: TokenizerCache,
        rule: HistoryRule = native_history,
    ) -> Prompt:
        if prompt := self._prompts.cached_prompt(path, options, today, cache, rule):
            return prompt
        return await self._on_worker(owner, partial(self._prompts.build, path, options, today, cache, rule))

    async def build_job(
        self,
        owner: str,
        path: Sequence[Message],
        options: Options,
        today: date,
        cache: TokenizerCache,
        *,
        reply: bool = True,
    ) -> Job:
        prompt = await self.build_prompt(owner, path, options, today, cache)
        return await self.job_for(owner, prompt, options, reply=reply)

    async def build_raw_prompt(self, owner: str, given: str | Sequence[int], options: Options) -> Prompt:
        return await self._on_worker(owner, partial(self._prompts.build_raw, given, options))

    async def tokenize(self, owner: str, text: str, *, as_prompt: bool) -> list[int]:
        return await self._on_worker(owner, partial(self._prompts.tokenize, text, as_prompt=as_prompt))

    async def job_for(
        self, owner: str, prompt: Prompt, options: Options, *, reply: bool, loose: Collection[str] = ()
    ) -> Job:
        build = partial(build_job, self._model, prompt, options, reply=reply, loose=loose)
        if is_quick_to_build(options):
            return build()
        return await self._on_worker(owner, build)

    async def check_images(self, owner: str, images: Iterable[tuple[str, ImageUrl]], cache: TokenizerCache) -> None:
        """Refuse an unreadable image by its field's name. Once stored, it would fail every later turn on its branch."""
        for field, image in images:
            await self._on_worker(owner, partial(self._multimodal.open, image, cache, field))

    async def _on_worker(self, owner: str, work: Callable[[], Result]) -> Result:
        async with self._worker_limits.setdefault(owner, asyncio.Semaphore(MAX_WORKERS_PER_OWNER)):
            return await asyncio.to_thread(work)
