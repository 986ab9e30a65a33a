"""A loaded model, with its runner, KV cache, prompt builder and defaults."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmchat.cache.interface import Cache
from warmchat.constraints.grammar import GrammarCompiler
from warmchat.engine.costs import TokenCost
from warmchat.engine.scheduler import DEFAULT_MAX_RUNNING
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.forced import Forced
from warmchat.engine.speculative.head_drafter import HeadDrafter
from warmchat.engine.speculative.lookup import Lookup
from warmchat.engine.speculative.speculator import Proposer
from warmchat.models.progress import Progress
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import PromptBuilder
from warmchat.protocol.options import Options
from warmchat.runners.interface import DraftHead, Runner, fast_parts
from warmchat.sampling.params import NoiseKeys
from warmchat.serving.text_translation import DraftText


@dataclass(frozen=True)
class LoadedDraft:
    name: str
    runner: Runner
    cache: Cache
    context: int
    step_cost: float  # as a fraction of the target model's step
    text: DraftText | None  # None if it reads the target's own tokens

    def proposer(self, target_vocabulary: int) -> DraftModel:
        if self.text:
            return DraftModel(self.runner, self.cache, self.context, None, self.step_cost, self.text.noise_keys)
        return DraftModel(self.runner, self.cache, self.context, target_vocabulary, self.step_cost)

    def close(self) -> None:
        self.cache.close()
        self.runner.close()


@dataclass(frozen=True)
class LoadedHead:
    name: str
    head: DraftHead
    size: int  # of its weights, in bytes
    hidden: int  # the width of the states that it takes
    step_cost: float = 1.0  # as a fraction of the target model's step


@dataclass(frozen=True)
class ModelFacts:
    """What clients are told of a model. It holds none of the model's memory, so it can outlive it."""

    name: str
    context: int
    images: bool
    soft_prompts: list[str]
    defaults: Options
    running: dict[str, Any]  # how it runs, for `GET /ready`
    reasons: bool  # its template has reasoning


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
    grammars: GrammarCompiler
    # Builds transformers' parser, if the tokenizer has a response template.
    response_parser: Callable[..., Any] | None = None
    noise_keys: NoiseKeys | None = None
    draft: LoadedDraft | None = None
    head: LoadedHead | None = None
    load_draft: Callable[[Progress], LoadedDraft | None] | None = None  # for a draft model that loads while it serves
    step_time: float = 1.0  # seconds, for one token
    token_cost: TokenCost = field(default_factory=TokenCost)
    max_running: int = DEFAULT_MAX_RUNNING
    step_seconds: float | None = None  # see `StepPacer`
    notes: dict[str, str] = field(default_factory=dict)  # further lines for the start-up banner

    def facts(self) -> ModelFacts:
        runner, multimodal = self.runner, self.prompts.multimodal
        running = {"runner": runner.name, "device": runner.device, "precision": runner.precision}
        how = running | {"fast_parts": fast_parts(runner), "context": self.context, "cache_tokens": self.cache.capacity}
        images = multimodal.image_encoder is not None
        soft_prompts, reasons = list(multimodal.soft_prompts), self.prompts.template.has_reasoning
        return ModelFacts(self.name, self.context, images, soft_prompts, self.defaults, how, reasons)

    def proposers(self) -> list[Proposer]:
        """The sources of draft tokens. There are none if the cache cannot drop a rejected draft's KV."""
        if not self.cache.capabilities.can_rewind:
            return []
        proposers: list[Proposer] = [Forced(), Lookup()]
        if self.draft:
            proposers.append(self.draft.proposer(self.runner.vocabulary))
        if self.head:
            proposers.append(HeadDrafter(self.head.head, self.cache, self.runner.vocabulary, self.head.step_cost))
        return proposers
