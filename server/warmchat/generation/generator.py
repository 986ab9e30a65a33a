"""A loaded model: it builds prompts and starts replies."""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from warmchat.cache.interface import Cache
from warmchat.engine import sequence
from warmchat.engine.loop import Engine
from warmchat.engine.sampling import Sampling
from warmchat.engine.stopping import StoppingCriterion
from warmchat.generation.prompt import Prompt, PromptBuilder
from warmchat.generation.reply import Courier, Reply
from warmchat.generation.template import PLAIN, RAW
from warmchat.generation.tracker import DeltaTracker
from warmchat.generation.vocabulary import Vocabulary
from warmchat.protocol.options import Options
from warmchat.runners.interface import Runner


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


class Generator:
    """Make and use it on the event loop. It owns the engine's thread until `close`."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self._courier = Courier(asyncio.get_running_loop())
        self.engine = Engine(model.runner, model.cache, self._courier.after_step)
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
                owner=hashlib.sha256(f"{model.fingerprint} {owner}".encode()).digest(),
                session=session,
                sampling=Sampling(**options.model_dump(include=set(Sampling.__slots__), exclude_none=True)),
                criterion=criterion,
                listener=reply,
                alone=alone,
            )
        )
        return reply

    def close(self) -> None:
        self.engine.close()
