"""Builds prompts and jobs on worker threads, so that tokenising and compiling never block the event loop."""

from collections.abc import Collection, Sequence
from datetime import date
from functools import partial
from weakref import WeakKeyDictionary

from warmchat.prompt.builder import Prompt, PromptBuilder
from warmchat.prompt.compaction import Compaction
from warmchat.prompt.history import HistoryRule, native_history
from warmchat.prompt.multimodal.inputs import UnreadableImage
from warmchat.prompt.summaries import SummaryPlan
from warmchat.prompt.summary_prompts import SummaryPrompts, SummaryRequest
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ImageUrl, Message, images_in
from warmchat.protocol.options import Options
from warmchat.serving.job import Job, build_job, is_quick_to_build
from warmchat.serving.model import LoadedModel
from warmchat.workers import Workers, is_large

MAX_INLINE_MESSAGES = 1000  # in a path that is gone through on the event loop

NamedImages = Sequence[tuple[str, ImageUrl]]  # each with its field's name


class ConversationCache:
    """One conversation's `TokenizerCache` for each model. Unloading a model drops its own."""

    def __init__(self) -> None:
        self._by_model: WeakKeyDictionary[PromptBuilder, TokenizerCache] = WeakKeyDictionary()

    def of(self, prompts: PromptBuilder) -> TokenizerCache:
        return self._by_model.setdefault(prompts, TokenizerCache())

    def clear(self) -> None:
        self._by_model.clear()


class InputProcessor:
    """Use it on the event loop. Every method may raise `Refusal`."""

    def __init__(self, model: LoadedModel, workers: Workers) -> None:
        self._model = model
        self._workers = workers
        self._prompts = model.prompts
        self._multimodal = model.prompts.multimodal

    async def build_prompt(
        self,
        owner: str,
        path: Sequence[Message],
        options: Options,
        today: date,
        conversation: ConversationCache,
        rule: HistoryRule = native_history,
        images: NamedImages = (),
    ) -> Prompt:
        """`images` are those that have just been sent. Only the ones that fit into the prompt are decoded."""
        self._refuse_newest_image(path, images)
        cache = conversation.of(self._prompts)
        cached = partial(self._prompts.cached_prompt, path, options, today, cache, rule)
        is_quick = len(path) <= MAX_INLINE_MESSAGES and not is_large(options)
        if is_quick and (prompt := cached()):
            return prompt

        def build() -> Prompt:
            try:
                return (None if is_quick else cached()) or self._prompts.build(path, options, today, cache, rule)
            except Refusal as refusal:
                cache.clear()  # of what was refused
                if isinstance(refusal, UnreadableImage):
                    field = next((field for field, image in images if image == refusal.image), "messages")
                    raise UnreadableImage(refusal.image, refusal.cause, field) from None
                raise

        return await self._workers.run(owner, build)

    async def build_next_trim(
        self, owner: str, path: Sequence[Message], options: Options, today: date, conversation: ConversationCache
    ) -> Prompt:
        cache = conversation.of(self._prompts)
        return await self._workers.run(
            owner, partial(self._prompts.build, path, options, today, cache, is_next_trim=True)
        )

    async def plan_compaction(
        self, owner: str, path: Sequence[Message], options: Options, conversation: ConversationCache, *, ahead: bool
    ) -> Compaction | None:
        return await self._workers.run(
            owner, partial(self._summaries(conversation).plan_compaction, path, options, ahead=ahead)
        )

    async def plan_whole_summary(
        self, owner: str, path: Sequence[Message], options: Options, conversation: ConversationCache
    ) -> SummaryPlan:
        return await self._workers.run(owner, partial(self._summaries(conversation).plan_whole, path, options))

    async def summary_request(
        self,
        owner: str,
        plan: SummaryPlan,
        previous: str,
        chunk: list[Message],
        options: Options,
        today: date,
        conversation: ConversationCache,
    ) -> SummaryRequest:
        request = self._summaries(conversation).request
        return await self._workers.run(owner, partial(request, plan, previous, chunk, options, today))

    def _summaries(self, conversation: ConversationCache) -> SummaryPrompts:
        return SummaryPrompts(self._prompts, conversation.of(self._prompts))

    async def build_raw_prompt(self, owner: str, given: str | Sequence[int], options: Options) -> Prompt:
        return await self._workers.run(owner, partial(self._prompts.build_raw, given, options))

    async def tokenize(self, owner: str, text: str, *, as_prompt: bool) -> list[int]:
        return await self._workers.run(owner, partial(self._prompts.tokenize, text, as_prompt=as_prompt))

    async def job_for(
        self, owner: str, prompt: Prompt, options: Options, *, reply: bool, loose: Collection[str] = ()
    ) -> Job:
        build = partial(build_job, self._model, prompt, options, reply=reply, loose=loose)
        return build() if is_quick_to_build(options) else await self._workers.run(owner, build)

    async def with_seeds(self, owner: str, job: Job, seeds: Sequence[int]) -> list[Job]:
        if not seeds or is_quick_to_build(job.options):
            return list(map(job.with_seed, seeds))
        return await self._workers.run(owner, lambda: list(map(job.with_seed, seeds)))

    async def check_options(self, owner: str, options: Options) -> None:
        await self._workers.run_if_large(owner, options, partial(self._prompts.check, options))

    async def check_images(
        self, owner: str, path: Sequence[Message], images: NamedImages, conversation: ConversationCache
    ) -> None:
        """Refuse an unreadable image before it is stored, or it would fail every later turn on its branch."""
        self._refuse_newest_image(path, images)
        cache = conversation.of(self._prompts)
        try:
            for field, image in images if self._multimodal.image_encoder else ():
                await self._workers.run(owner, partial(self._multimodal.check, image, cache, field))
        except Refusal:
            cache.clear()
            raise

    def _refuse_newest_image(self, path: Sequence[Message], images: NamedImages) -> None:
        """To a model that reads only text, an image in an earlier message is shown as `[image]`."""
        if images and not self._multimodal.image_encoder:
            newest = next((each["content"] for each in reversed(path) if each["role"] in ("user", "tool")), "")
            if count := len(images_in(newest)):
                self._multimodal.encoder_for(images[-count:][0][0])
