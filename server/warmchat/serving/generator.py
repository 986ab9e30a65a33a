"""Starts replies and prefetches on the engine."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey, Purpose
from warmchat.engine.device_lock import DeviceLock
from warmchat.engine.head_start import MAX_TOKENS, HeadStart
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.sequence import Counts, EngineRequest
from warmchat.engine.stopping import StoppingCriterion
from warmchat.metrics import ModelMetrics
from warmchat.prompt.boundaries import message_boundaries
from warmchat.prompt.builder import Prompt
from warmchat.protocol.options import Options
from warmchat.sampling.params import Choice, SamplingParams
from warmchat.serving.draft_loader import DraftLoader
from warmchat.serving.handover import Backpressure, UpdateBatcher
from warmchat.serving.input_processor import InputProcessor
from warmchat.serving.job import Job
from warmchat.serving.listener import ReplyListener, replay_tokens
from warmchat.serving.meter import ReplyMeter
from warmchat.serving.model import LoadedModel
from warmchat.serving.options import resolve
from warmchat.serving.stream import ReplyStream
from warmchat.serving.text_translation import TextTranslation
from warmchat.serving.usage import UsageCounter
from warmchat.workers import Workers

if TYPE_CHECKING:
    from warmchat.serving.local_model import LoadedDraft

RAW_TOKENS = 700  # of a prompt with no template, that a draft model reads

PrefetchPart = Literal["history", "typing", "whole", "next trim"]
PURPOSES: dict[PrefetchPart, Purpose] = {
    "history": "background",
    "typing": "unsent",
    "whole": "unsent",
    "next trim": "spare",
}


def random_seed() -> int:
    return secrets.randbits(63)


def _samples_only(options: Options) -> bool:
    """Whether the reply needs nothing of the engine but its sampled tokens and their scores."""
    return not ((options.beams or 1) > 1 or options.scores_prompt or options.logits)


def _processing(job: Job) -> Options | None:
    """The options that may have shaped the job's logits processor, if it has one."""
    return job.options.model_copy(update={"model": None, "max_tokens": None}) if job.logits_processor else None


def _deliver(choices: list[Choice], listener: ReplyListener, criterion: StoppingCriterion, job: Job) -> bool:
    """Give a listener the reply's first tokens, which the engine has not. Return whether the reply goes on."""
    if listener.close_spent_reasoning(is_scored=job.options.logprobs is not None):
        return True
    for count, choice in enumerate(choices, 1):
        reason = "stop" if listener.on_token(choice) else criterion.after(choice.token, count)
        if listener.must_resume:
            break
        if reason:
            listener.on_end(reason, Counts(cached=len(job.prompt.tokens)), None)
            return False
    return True


class Generator:
    """Create and use it on the event loop. It owns the engine's thread until `close`."""

    def __init__(
        self, model: LoadedModel, metrics: ModelMetrics, workers: Workers, max_backlog: int, device: DeviceLock
    ) -> None:
        """`max_backlog` is the most bytes of logits that one reply may have waiting."""
        self.model, self.metrics, self._unreported = model, metrics, ModelMetrics()
        self.inputs, self._workers = InputProcessor(model, workers), workers
        # Half for the rows that wait, and half for those that the next step adds.
        self._max_logits_rows = max(1, max_backlog // 2 // (4 * model.token_count))
        self._batcher = UpdateBatcher(asyncio.get_running_loop())
        self.engine = model.start_engine(self._batcher.after_step, device)
        self._is_closed, self._draft = False, model.draft
        self._draft_loader = None
        if model.load_draft:
            self._draft_loader = DraftLoader(model.load_draft, self.engine, self._add_draft, model.name)
            self._draft_loader.start()

    @property
    def healthy(self) -> bool:
        return self.engine.healthy

    @property
    def can_share_kv(self) -> bool:
        return self.model.can_share_kv

    def resolve_options(self, options: Options, inherited: dict[str, Any], seed: int | None = None) -> Options:
        """Fill in inherited options, defaults and a seed. The result is enough to generate the same reply again.

        `seed` is used if they have none, in place of a random one.
        """
        if arguments := inherited.get("template_args"):  # they may have been given for another model
            inherited = inherited | {"template_args": self.model.prompts.template.known_arguments(arguments)}
        return resolve(options, inherited, self.model.defaults).over(
            Options(seed=random_seed() if seed is None else seed)
        )

    def start(
        self,
        job: Job,
        owner: str,
        session: str,
        *,
        replay: Sequence[int] = (),
        alone: bool = False,
        is_background: bool = False,
    ) -> ReplyStream:
        """Start a reply, or resume one after the tokens in `replay`.

        With `alone`, no other sequence shares its batch until its next token has been sampled. For `is_background`, see
        `EngineRequest`; no metric counts such a reply.
        """
        prompt, options = job.prompt, job.options
        criterion, detokenizer = StoppingCriterion(job.max_tokens, job.end_tokens), job.new_detokenizer()
        usage, limit = UsageCounter(len(prompt.tokens)), job.reasoning_limit(self.model, detokenizer, replay)
        backpressure = Backpressure(self.engine.wake, self._max_logits_rows)
        metrics = self._unreported if is_background else self.metrics
        stream = ReplyStream(
            backpressure,
            ReplyMeter(metrics, is_prompt_only=job.max_tokens == 0, is_resumed=bool(replay)),
            partial(self._interrupt, criterion),
            limit.answer_now,
            job.validator,
            replay_tokens(replay, detokenizer, usage),
            partial(self._workers.run, owner),
        )
        new_request = self._request_factory(job, owner, session, criterion, is_background=is_background)

        def resume(listener: ReplyListener) -> None:
            self.engine.add(new_request(listener=listener, replay=tuple(limit.reply)))

        def new_listener(batcher: UpdateBatcher) -> ReplyListener:
            vocabulary = self.model.vocabulary
            return ReplyListener(detokenizer, vocabulary, usage, backpressure, batcher, stream.receive, limit, resume)

        choices = []
        is_plain = job.max_tokens and not (replay or is_background) and _samples_only(options)
        if is_plain and (head_start := self.engine.head_start(session)):
            choices = head_start.for_reply(prompt.tokens, self._sampling(options), _processing(job))
        batcher = UpdateBatcher(asyncio.get_running_loop())  # the event loop's own, as the engine may be in a step
        goes_on = _deliver(choices, new_listener(batcher), criterion, job)
        batcher.after_step(idle=True)
        if goes_on:
            listener, search = new_listener(self._batcher), job.beam_search(replay)
            request = new_request(
                listener=listener, replay=() if search else tuple(limit.reply), run_alone=alone, search=search
            )
            self.engine.add(self._with_prompt_scores(request, listener, options))
        return stream

    def prefetch(self, prompt: Prompt, owner: str, session: str, part: PrefetchPart, job: Job | None = None) -> None:
        """Prefill a likely prompt while the engine is idle.

        Unless `part` is "whole", the last message's final token and the template's closing tokens are left out, because
        more text will be typed there. With a whole prompt's `job`, its reply is begun too.
        """
        tokens = prompt.tokens if part == "whole" else prompt.tokens[: -1 - self.model.prompts.closing_tokens]
        boundaries = self._boundaries(prompt)
        cache_key = CacheKey(self._salt(owner), session, prompt.shared_length, PURPOSES[part], boundaries=boundaries)
        # An encoder is bidirectional, so the KV of a partial prompt would be of no use.
        if tokens and not self.model.prompts.template.for_encoder:
            reply = None
            if job and self.can_share_kv and _samples_only(job.options):
                reply = partial(self._head_start_request, job, owner, session)
            self.engine.prefetch(Prefetch(tokens, cache_key, part == "whole", prompt.new_embeddings(), reply))
        if part in ("history", "whole") and (translation := self._translation(prompt)):
            self.engine.prefetch_draft(translation, cache_key)

    def prefetch_system_prompt(self) -> None:
        tokens = self.model.prompts.server_tokens(date.today(), Options())
        if tokens and self.can_share_kv:
            cache_key = CacheKey(NO_SALT, NO_SESSION, len(tokens), "background", boundaries=(len(tokens),))
            self.engine.prefetch(Prefetch(tokens, cache_key))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        if self._draft_loader:
            self._draft_loader.close()
        load = self.engine.load
        self.metrics.earlier_cache_hits.update({use.tier: use.hits for use in load.tiers})
        self.metrics.earlier_state_hits.update({use.tier: use.hits for use in load.state_tiers})
        self.engine.close()
        if self._draft_loader:
            self._draft_loader.join()
        if self._draft:  # the engine may have closed before it got it
            self._draft.runner.close()
        if image_encoder := self.model.prompts.multimodal.image_encoder:
            image_encoder.close()

    def _sampling(self, options: Options) -> SamplingParams:
        given = options.model_dump(include=set(SamplingParams.__slots__), exclude_none=True)
        return SamplingParams(**given, noise_keys=self.model.noise_keys)

    def _head_start_request(self, job: Job, owner: str, session: str, head_start: HeadStart) -> EngineRequest:
        head_start.sampling, head_start.processing = self._sampling(job.options), _processing(job)
        criterion = StoppingCriterion(min(MAX_TOKENS, job.max_tokens), job.end_tokens)
        new_request = self._request_factory(job, owner, session, criterion, is_background=True)
        return new_request(listener=head_start, is_unsent=True)

    def _add_draft(self, draft: "LoadedDraft") -> None:
        self._draft = draft
        self.engine.add_proposer(draft.proposer(self.model.token_count))

    def _translation(self, prompt: Prompt) -> TextTranslation | None:
        if not (self._draft and self._draft.text):
            return None
        vocabulary = self.model.vocabulary
        if prompt.is_raw:  # the reply simply continues it
            text = vocabulary.spell(prompt.tokens[prompt.hidden_length :][-RAW_TOKENS:]).decode(errors="ignore")
            return TextTranslation(vocabulary, self._draft.text, (), text)
        return TextTranslation(vocabulary, self._draft.text, prompt.messages, prompt.opening)

    def _request_factory(
        self, job: Job, owner: str, session: str, criterion: StoppingCriterion, *, is_background: bool
    ) -> Callable[..., EngineRequest]:
        """It has the fields that all of a reply's requests share."""
        prompt = job.prompt
        return partial(
            EngineRequest,
            prompt=prompt.tokens,
            owner=self._salt(owner),
            session=session,
            sampling=self._sampling(job.options),
            criterion=criterion,
            shared_length=prompt.shared_length,
            boundaries=self._boundaries(prompt),
            max_draft_tokens=job.options.draft_tokens or 0,
            hidden_length=prompt.hidden_length,
            translation=self._translation(prompt),
            logits_processor=job.logits_processor,
            placeholders=prompt.new_embeddings(),
            is_background=is_background,
        )

    def _with_prompt_scores(self, request: EngineRequest, listener: ReplyListener, options: Options) -> EngineRequest:
        listed = request.prompt[request.hidden_length :] if options.scores_prompt else []
        if options.prompt_logprobs is not None:
            placeholders = request.placeholders
            listener.expect_prompt_scores(list(map(placeholders.token, listed)) if placeholders else listed)
        if len(listed) < 2:
            return request
        sampling = SamplingParams(logprobs=options.prompt_logprobs, logits=bool(options.prompt_logits))
        most = self._max_logits_rows if options.prompt_logits else None
        return replace(request, score_prompt=sampling, max_scored_tokens=most)

    def _interrupt(self, criterion: StoppingCriterion) -> None:
        criterion.interrupt()
        self.engine.wake()

    def _boundaries(self, prompt: Prompt) -> tuple[int, ...]:
        if not self.model.saves_states:
            return ()
        return message_boundaries(prompt.tokens, self.model.end_tokens, prompt.shared_length)

    def _salt(self, owner: str) -> bytes:
        return hashlib.sha256(f"{self.model.fingerprint} {owner}".encode()).digest()
