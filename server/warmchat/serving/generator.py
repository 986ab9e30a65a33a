"""Starts replies and readings on the engine."""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence
from datetime import date
from typing import Any, Literal

from warmchat.cache.interface import NO_SALT, NO_SESSION, CacheKey
from warmchat.engine.loop import Engine
from warmchat.engine.placeholders import PlaceholderEmbeddings
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.sequence import EngineRequest
from warmchat.engine.stopping import StoppingCriterion
from warmchat.metrics import Metrics
from warmchat.prompt.builder import Prompt
from warmchat.protocol.options import Options
from warmchat.sampling.params import SamplingParams
from warmchat.serving.job import Job
from warmchat.serving.meter import Meter
from warmchat.serving.model import LoadedModel
from warmchat.serving.options import resolve
from warmchat.serving.reply import Courier, Reply


class Generator:
    """Make and use it on the event loop. It owns the engine's thread until `close`."""

    def __init__(self, model: LoadedModel, metrics: Metrics) -> None:
        self.model, self.metrics = model, metrics
        self._courier = Courier(asyncio.get_running_loop())
        self.engine = Engine(model.runner, model.cache, self._courier.after_step, model.proposers(), model.token_cost)
        self.engine.start()

    def resolve(self, options: Options, held: dict[str, Any]) -> Options:
        """The options with their defaults and a seed, from which the same reply can be made again."""
        return resolve(options, held, self.model.defaults).over(Options(seed=secrets.randbits(63)))

    def start(self, job: Job, owner: str, session: str, *, replay: Sequence[int] = (), alone: bool = False) -> Reply:
        """Start a reply, or carry one on after the tokens in `replay`."""
        prompt, options, tracker, search = job.prompt, job.options, job.new_detokenizer(), job.beam_search(replay)
        said = "".join(tracker.push(token).text for token in replay)
        criterion = StoppingCriterion(job.max_tokens, job.end_tokens)
        position = len(prompt.tokens) + len(replay)
        meter = Meter(self.metrics, len(prompt.tokens), is_reply=job.max_tokens > 0, is_carried_on=bool(replay))
        reply = Reply(tracker, self.model.vocabulary, criterion, self._courier, self.engine.wake, position, meter)
        if job.validator:
            reply.check_with(job.validator.find_error, said)
        placeholders = PlaceholderEmbeddings(prompt.placeholders) if prompt.placeholders else None
        score_prompt = None
        if options.prompt_logprobs is not None:
            listed = prompt.tokens[prompt.hidden :]
            reply.begin_prompt_scores(list(map(placeholders.token, listed)) if placeholders else listed)
        if options.scores_prompt and prompt.hidden + 1 < len(prompt.tokens):
            score_prompt = SamplingParams(logprobs=options.prompt_logprobs, logits=bool(options.prompt_logits))
        self.engine.add(
            EngineRequest(
                prompt=prompt.tokens,
                owner=self._salt(owner),
                session=session,
                sampling=SamplingParams(**options.model_dump(include=set(SamplingParams.__slots__), exclude_none=True)),
                criterion=criterion,
                listener=reply,
                replay=() if search else tuple(replay),
                run_alone=alone,
                shared_length=prompt.shared,
                max_draft_tokens=options.draft_tokens or 0,
                hidden_length=prompt.hidden,
                logits_processor=job.logits_processor,
                placeholders=placeholders,
                score_prompt=score_prompt,
                search=search,
            )
        )
        return reply

    def read(self, prompt: Prompt, owner: str, session: str, part: Literal["history", "typing", "whole"]) -> None:
        """Read a prompt ahead. Unless it is `whole`, its last message's end is left out, as more will be typed."""
        tokens = prompt.tokens if part == "whole" else prompt.tokens[: -1 - self.model.prompts.closing_tokens]
        cache_key = CacheKey(self._salt(owner), session, prompt.shared, "background" if part == "history" else "unsent")
        if tokens and not self.model.prompts.template.for_encoder:  # each word changes all that an encoder has made
            placeholders = PlaceholderEmbeddings(prompt.placeholders) if prompt.placeholders else None
            self.engine.prefetch(Prefetch(tokens, cache_key, part == "whole", placeholders))

    def read_system_prompt(self) -> None:
        tokens = self.model.prompts.server_tokens(date.today())
        if tokens and self.model.cache.capabilities.can_share:
            self.engine.prefetch(Prefetch(tokens, CacheKey(NO_SALT, NO_SESSION, len(tokens), "background")))

    def close(self) -> None:
        self.engine.close()
        if image_encoder := self.model.prompts.multimodal.image_encoder:
            image_encoder.close()

    def _salt(self, owner: str) -> bytes:
        return hashlib.sha256(f"{self.model.fingerprint} {owner}".encode()).digest()
