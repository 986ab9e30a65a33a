"""Asks proposers for draft tokens, and schedules those that are worth verifying.

A draft token is accepted only if it is the very token that sampling chooses, so speculation never changes a reply.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from warmchat.cache.types import CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import MARGIN, DraftBudget
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.translation import Translation
from warmchat.runners.interface import OutOfMemory, Runner, TreeRunner

log = logging.getLogger(__name__)


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        """Fill each sequence's `draft.tokens`, or replace an earlier proposer's with likelier ones."""

    def end(self, sequence: Sequence) -> None:
        """Drop any state for a sequence that has finished."""

    def forget(self, session: str) -> None:
        """Drop any cached KV of a session that has been deleted."""

    def close(self) -> None: ...


class _Candidate(NamedTuple):
    chance: float  # that it and all the draft tokens before it are accepted
    sequence: Sequence
    leaf: int | None = None  # the index of the draft token whose second it is


class Speculator:
    def __init__(self, proposers: list[Proposer], token_cost: TokenCost, runner: Runner) -> None:
        self._proposers, self._token_cost, self._runner = proposers, token_cost, runner

    @property
    def is_reading_ahead(self) -> bool:
        return any(each.is_reading_ahead for each in self._draft_models)

    @property
    def _draft_models(self) -> list[DraftModel]:
        return [each for each in self._proposers if isinstance(each, DraftModel)]

    def add(self, proposer: Proposer) -> None:
        self._proposers.append(proposer)

    def propose(self, decoding: list[Sequence], batch_tokens: int, room: int) -> None:
        """Set each sequence's `draft`, for a step that has `batch_tokens` already and `room` for more."""
        for sequence in decoding:
            sequence.draft.clear()
        cost = self._token_cost
        if MARGIN * cost.of_next(batch_tokens) * len(decoding) > cost.of_step(batch_tokens):  # even for a sure token
            return
        max_tokens = {sequence: self._max_draft_tokens(sequence, room) for sequence in decoding}
        budget = DraftBudget(cost, batch_tokens, len(decoding), max_tokens)
        for proposer in list(self._proposers):
            with self._dropped_on_failure(proposer):
                proposer.propose([each for each in decoding if max_tokens[each]], budget)
        self._schedule(max_tokens, batch_tokens, room)

    def prefetch(self, translation: Translation, cache_key: CacheKey) -> None:
        for model in self._draft_models:
            with self._dropped_on_failure(model):
                model.prefetch(translation, cache_key)

    def read_ahead(self) -> None:
        for model in self._draft_models:
            with self._dropped_on_failure(model):
                model.read_ahead()

    def set_attached(self, session: str, attached: bool) -> None:
        for model in self._draft_models:
            model.set_attached(session, attached)

    def end(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.end(sequence)

    def forget(self, session: str) -> None:
        for proposer in self._proposers:
            proposer.forget(session)

    def close(self) -> None:
        for proposer in self._proposers:
            proposer.close()

    @contextmanager
    def _dropped_on_failure(self, proposer: Proposer) -> Iterator[None]:
        try:
            yield
        except OutOfMemory:
            pass
        except Exception:
            log.exception("A source of draft tokens failed, and is switched off")
            self._proposers.remove(proposer)
            proposer.close()

    def _max_draft_tokens(self, sequence: Sequence, room: int) -> int:
        """A draft stops short of the reply's limit, and of the length at which the RoPE variant changes."""
        request = sequence.request
        count = min(request.max_draft_tokens, request.criterion.max_tokens - sequence.generated - 1, room)
        while count > 0 and self._runner.rope_variant(len(sequence.tokens) + count) != sequence.rope_variant:
            count -= 1
        return count

    def _candidates(self, sequence: Sequence, max_tokens: int) -> list[_Candidate]:
        """The likeliest first, which puts each after the draft tokens that it follows."""
        chain, leaves, chance = [], [], 1.0
        for index, draft_token in enumerate(sequence.draft.tokens):
            if second := draft_token.second:
                leaves.append(_Candidate(chance * second.chance, sequence, index))
            chance *= draft_token.chance
            chain.append(_Candidate(chance, sequence))
        runner, end = self._runner, len(sequence.tokens) + len(chain) + len(leaves)
        if not (leaves and isinstance(runner, TreeRunner) and runner.takes_leaves(sequence.computed, end)):
            return chain
        return sorted(chain + leaves, key=lambda candidate: -candidate.chance)[:max_tokens]

    def _schedule(self, max_tokens: dict[Sequence, int], batch_tokens: int, room: int) -> None:
        """Take the likeliest draft tokens first, and as many as give the most expected output for each unit of time."""
        candidates = [each for sequence, most in max_tokens.items() for each in self._candidates(sequence, most)]
        candidates.sort(key=lambda candidate: -candidate.chance)
        cost, expected = self._token_cost, float(len(max_tokens))
        attention = cost.attention * sum(len(sequence.tokens) for sequence in max_tokens)
        best_rate, best_count = expected / (cost.of_step(batch_tokens) + attention), 0
        for count, (chance, sequence, _) in enumerate(candidates[:room], 1):
            expected += chance / MARGIN
            attention += cost.attention * len(sequence.tokens)
            if (rate := expected / (cost.of_step(batch_tokens + count) + attention)) > best_rate:
                best_rate, best_count = rate, count
        for _, sequence, leaf in candidates[:best_count]:
            if leaf is None:
                sequence.draft.scheduled += 1
            else:
                sequence.draft.leaves.append(leaf)
