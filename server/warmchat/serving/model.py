"""A model with all that has been loaded for it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmchat.cache.interface import Cache
from warmchat.constraints.grammar import GrammarCompiler
from warmchat.engine.costs import TokenCost
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.forced import Forced
from warmchat.engine.speculative.lookup import Lookup
from warmchat.engine.speculative.speculator import Proposer
from warmchat.output.vocabulary import Vocabulary
from warmchat.prompt.builder import PromptBuilder
from warmchat.protocol.options import Options
from warmchat.runners.interface import Runner

SURE_LOOKUP = 0.7  # beside a draft model, only a lookup this likely is better than its guess


@dataclass(frozen=True)
class LoadedDraft:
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
    grammars: GrammarCompiler
    response_parser: Callable[..., Any] | None = None  # makes transformers' own, if the tokenizer declares one
    draft: LoadedDraft | None = None
    token_cost: TokenCost = field(default_factory=TokenCost)

    def proposers(self) -> list[Proposer]:
        if not self.cache.capabilities.can_rewind:
            return []
        if not (draft := self.draft):
            return [Forced(), Lookup()]
        return [
            Forced(),
            Lookup(SURE_LOOKUP),
            DraftModel(draft.runner, draft.cache, draft.context, self.runner.vocabulary, draft.step_cost),
        ]
