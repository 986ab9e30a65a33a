"""A loaded model: it builds prompts and starts replies."""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Literal

from warmchat.cache.interface import EVERYONE, NO_SESSION, Cache, Claim
from warmchat.cache.paged import PagedCache
from warmchat.engine import sequence
from warmchat.engine.costs import RowCost
from warmchat.engine.draft_model import DraftModel
from warmchat.engine.lookup import Lookup
from warmchat.engine.loop import Engine
from warmchat.engine.reading import Reading
from warmchat.engine.speculation import Proposer
from warmchat.engine.stopping import StoppingCriterion
from warmchat.generation.prompt import Prompt, PromptBuilder
from warmchat.generation.reply import Courier, Reply
from warmchat.generation.template import PLAIN, RAW
from warmchat.generation.tracker import DeltaTracker
from warmchat.generation.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.runners.choices import Sampling
from warmchat.runners.interface import Runner

SURE_LOOKUP = 0.7  # beside a draft model, only a lookup this likely is better than its guess


@dataclass(frozen=True)
class Draft:
    runner: Runner
    cache: Cache
    context: int
    step_cost: float = 0.1  # as a share of the target's


@dataclass(frozen=True)
class LoadedModel:
    name: str
    fingerprint: str
    context: int
    runner: Runner
    cache: Cache
    prompts: PromptBuilder
    vocabulary: Vocabulary
    end_tokens: frozenset[int]
    defaults: Options
    draft: Draft | None = None
    row_cost: RowCost = field(default_factory=RowCost)

    def proposers(self) -> list[Proposer]:
        if not isinstance(self.cache, PagedCache):  # it may be unable to take a wrong guess back
            return []
        if not (draft := self.draft):
            return [Lookup()]
        return [
            Lookup(SURE_LOOKUP),
            DraftModel(draft.runner, draft.cache, draft.context, self.runner.vocabulary, draft.step_cost),
        ]


class Generator:
    """Make and use it on the event loop. It owns the engine's thread until `close`."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._courier = Courier(asyncio.get_running_loop())
        self.engine = Engine(model.runner, model.cache, self._courier.after_step, model.proposers(), model.row_cost)
        self.engine.start()

    def resolve(self, options: Options) -> Options:
        """The options with their defaults and a seed, from which the same reply can be made again."""
        resolved = options.over(self.model.defaults)
        return resolved.over(Options(seed=secrets.randbits(63)))

    def start(
        self,
        prompt: Prompt,
        options: Options,
        owner: str,
        session: str,
        *,
        replay: Sequence[int] = (),
        alone: bool = False,
    ) -> Reply:
        """Start a reply with resolved `options`, or carry one on after the tokens in `replay`."""
        model, template = self.model, self.model.prompts.template
        carries_on = bool(prompt.opening) or template.source == RAW
        tracker = DeltaTracker(
            model.vocabulary,
            [*(options.stop or ()), *template.stops],
            model.end_tokens,
            after=prompt.tokens[-1] if carries_on else None,
            skip_space=template.source == PLAIN and not carries_on,
        )
        for token in replay:
            tracker.push(token)
        room = model.context - len(prompt.tokens)
        criterion = StoppingCriterion(min(options.max_tokens or room, room), model.end_tokens)
        reply = Reply(tracker, model.vocabulary, criterion, self._courier, self.engine.wake)
        self.engine.add(
            sequence.Sequence(
                tokens=[*prompt.tokens, *replay],
                prompt_length=len(prompt.tokens),
                owner=self._salt(owner),
                session=session,
                sampling=Sampling(**options.model_dump(include=set(Sampling.__slots__), exclude_none=True)),
                criterion=criterion,
                listener=reply,
                alone=alone,
                shared=prompt.shared,
                draft_tokens=options.draft_tokens or 0,
            )
        )
        return reply

    def read(self, prompt: Prompt, owner: str, session: str, part: Literal["history", "typing", "whole"]) -> None:
        """Read a prompt ahead. Unless it is `whole`, its last message's end is left out, as more will be typed."""
        tokens = prompt.tokens if part == "whole" else prompt.tokens[: -1 - self.model.prompts.closing_tokens]
        claim = Claim(self._salt(owner), session, prompt.shared, "spare" if part == "history" else "unsent")
        if tokens:
            self.engine.read(Reading(tokens, claim, is_whole=part == "whole"))

    def read_system_prompt(self) -> None:
        tokens = self.model.prompts.server_tokens(date.today())
        if tokens and isinstance(self.model.cache, PagedCache):
            self.engine.read(Reading(tokens, Claim(EVERYONE, NO_SESSION, len(tokens), "spare")))

    def close(self) -> None:
        self.engine.close()

    def _salt(self, owner: str) -> bytes:
        return hashlib.sha256(f"{self.model.fingerprint} {owner}".encode()).digest()
