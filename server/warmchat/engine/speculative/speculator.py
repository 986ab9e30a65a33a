"""Asks proposers for draft tokens, and schedules those that are worth verifying.

A draft token is accepted only if it is the very token that sampling chooses, so speculation never changes a reply.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from warmchat.engine.costs import TokenCost
from warmchat.engine.sequence import Sequence
from warmchat.runners.interface import OutOfMemory

log = logging.getLogger(__name__)

MARGIN = 1.1  # a draft token's expected gain must be this many times its cost, as both are estimates


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What one step can spend on draft tokens. Costs are in units of a step of one token."""

    token_cost: TokenCost
    batch_tokens: int  # without any draft tokens
    decoding: int  # how many sequences are decoding
    max_tokens: dict[Sequence, int]  # the longest draft for each of them

    def is_worthwhile(self, chance: float, earlier: int, extra_cost: float = 0.0) -> bool:
        """Whether a draft token with this chance could raise throughput, if every sequence has `earlier` already."""
        cost = self.token_cost.of_next(self.batch_tokens + earlier * self.decoding) + extra_cost
        return chance >= MARGIN * cost * self.decoding / self.token_cost.of_step(self.batch_tokens)


class Proposer(Protocol):
    def propose(self, sequences: list[Sequence], budget: DraftBudget) -> None:
        """Fill each sequence's `draft.tokens` with tokens that may be worth verifying."""

    def end(self, sequence: Sequence) -> None:
        """Drop any state for a sequence that has finished."""

    def forget(self, session: str) -> None:
        """Drop any cached KV of a session that has been deleted."""

    def close(self) -> None: ...


class Speculator:
    def __init__(self, proposers: list[Proposer], token_cost: TokenCost, rope_variant: Callable[[int], int]) -> None:
        """Each proposer is asked about the sequences for which those before it had nothing."""
        self._proposers, self._token_cost, self._rope_variant = proposers, token_cost, rope_variant

    def propose(self, decoding: list[Sequence], batch_tokens: int, room: int) -> None:
        """Set each sequence's `draft`, for a step that has `batch_tokens` already and `room` for more."""
        for sequence in decoding:
            sequence.draft.clear()
        max_tokens = {sequence: self._max_draft_tokens(sequence, room) for sequence in decoding}
        budget = DraftBudget(self._token_cost, batch_tokens, len(decoding), max_tokens)
        if not budget.is_worthwhile(chance=1, earlier=0):
            return
        for proposer in self._proposers:
            try:
                proposer.propose([each for each in decoding if max_tokens[each] and not each.draft.tokens], budget)
            except OutOfMemory:
                break
            except Exception:
                log.exception("Speculative decoding failed, and is switched off")
                self.close()
                self._proposers = []
                return
        self._schedule(decoding, batch_tokens, room)

    def end(self, sequence: Sequence) -> None:
        for proposer in self._proposers:
            proposer.end(sequence)

    def forget(self, session: str) -> None:
        for proposer in self._proposers:
            proposer.forget(session)

    def close(self) -> None:
        for proposer in self._proposers:
            proposer.close()

    def _max_draft_tokens(self, sequence: Sequence, room: int) -> int:
        """A draft stops short of the reply's limit, and of the length at which the RoPE variant changes."""
        request = sequence.request
        count = min(request.max_draft_tokens, request.criterion.max_tokens - sequence.generated - 1, room)
        while count > 0 and self._rope_variant(len(sequence.tokens) + count) != sequence.rope_variant:
            count -= 1
        return count

    def _schedule(self, decoding: list[Sequence], batch_tokens: int, room: int) -> None:
        """Take the likeliest draft tokens first, for as long as each raises the expected output per unit of time."""
        candidates = []
        for sequence in decoding:
            chance = 1.0  # that a draft token and all before it are accepted
            for draft_token in sequence.draft.tokens:
                chance *= draft_token.chance
                candidates.append((chance, sequence))
        candidates.sort(key=lambda candidate: -candidate[0])
        cost, expected_output = self._token_cost, float(len(decoding))
        for chance, sequence in candidates[:room]:
            if chance < MARGIN * cost.of_next(batch_tokens) * expected_output / cost.of_step(batch_tokens):
                break
            sequence.draft.scheduled += 1
            expected_output += chance
            batch_tokens += 1
