"""Asks proposers for draft tokens, and schedules those that are worth verifying.

A draft token is accepted only if it is the very token that sampling chooses, so speculation never changes a reply.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from warmchat.cache.types import CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.budget import MARGIN, DraftBudget
from warmchat.engine.speculative.draft_model import DraftModel
from warmchat.engine.speculative.translation import Translation
from warmchat.runners.interface import OutOfMemory

log = logging.getLogger(__name__)


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        """Fill each sequence's `draft.tokens`, or replace an earlier proposer's with likelier ones."""

    def end(self, sequence: Sequence) -> None:
        """Drop any state for a sequence that has finished."""

    def forget(self, session: str) -> None:
        """Drop any cached KV of a session that has been deleted."""

    def close(self) -> None: ...


class Speculator:
    def __init__(self, proposers: list[Proposer], token_cost: TokenCost, rope_variant: Callable[[int], int]) -> None:
        self._proposers, self._token_cost, self._rope_variant = proposers, token_cost, rope_variant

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
        self._schedule(decoding, batch_tokens, room)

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
        while count > 0 and self._rope_variant(len(sequence.tokens) + count) != sequence.rope_variant:
            count -= 1
        return count

    def _schedule(self, decoding: list[Sequence], batch_tokens: int, room: int) -> None:
        """Take the likeliest draft tokens first, and as many as give the most expected output for each unit of time."""
        candidates = []
        for sequence in decoding:
            chance = 1.0  # that a draft token and all before it are accepted
            for draft_token in sequence.draft.tokens:
                chance *= draft_token.chance
                candidates.append((chance, sequence))
        candidates.sort(key=lambda candidate: -candidate[0])
        cost, expected = self._token_cost, float(len(decoding))
        attention = cost.attention * sum(len(sequence.tokens) for sequence in decoding)
        best_rate, best_count = expected / (cost.of_step(batch_tokens) + attention), 0
        for count, (chance, sequence) in enumerate(candidates[:room], 1):
            expected += chance / MARGIN
            attention += cost.attention * len(sequence.tokens)
            if (rate := expected / (cost.of_step(batch_tokens + count) + attention)) > best_rate:
                best_rate, best_count = rate, count
        for _, sequence in candidates[:best_count]:
            sequence.draft.scheduled += 1
