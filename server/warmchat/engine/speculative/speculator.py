"""Guesses a reply's next tokens, so that one step can check several.

A guess is kept only if it is the very token that sampling chooses, so speculation never changes a reply.
"""

import logging
from collections.abc import Callable
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Protocol

from warmchat.engine.costs import TokenCost
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftToken
from warmchat.runners.interface import OutOfMemory

log = logging.getLogger(__name__)

MARGIN = 1.1  # a guess must promise this much more than it costs, as both are estimates


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What a step can afford. Costs are in units of a step of one row."""

    token_cost: TokenCost
    rows: int  # that the step has without guesses
    decoding: int
    most: dict[Sequence, int]  # guesses for each sequence

    def is_worth(self, chance: float, earlier: int, extra_cost: float = 0.0) -> bool:
        """Whether a guess might pay, if every sequence has had `earlier` guesses already."""
        cost = self.token_cost.of_next(self.rows + earlier * self.decoding) + extra_cost
        return chance >= MARGIN * cost * self.decoding / self.token_cost.of_step(self.rows)


class Proposer(Protocol):
    def propose(self, sequences: Many[Sequence], budget: DraftBudget) -> None:
        """Fill each sequence's `draft` with guesses that may be worth checking."""

    def end(self, sequence: Sequence) -> None: ...

    def forget(self, session: str) -> None: ...

    def close(self) -> None: ...


class Speculator:
    def __init__(self, proposers: Many[Proposer], token_cost: TokenCost, rope_variant: Callable[[int], int]) -> None:
        """Each proposer is asked about the sequences for which those before it had nothing."""
        self._proposers, self._token_cost = proposers, token_cost
        self._rope_variant = rope_variant

    def propose(self, decoding: Many[Sequence], rows: int, room: int) -> None:
        """Set each sequence's `draft` and `checked`, for a step that has `rows` already and `room` for more."""
        tokens = float(len(decoding))
        most = {sequence: self._max_draft_tokens(sequence, room) for sequence in decoding}
        budget = DraftBudget(self._token_cost, rows, len(decoding), most)
        for sequence in decoding:
            sequence.draft.tokens, sequence.draft.scheduled = [], 0
        for proposer in self._proposers if budget.is_worth(1, 0) else ():
            try:
                proposer.propose(
                    [sequence for sequence in decoding if most[sequence] and not sequence.draft.tokens], budget
                )
            except OutOfMemory:
                break
            except Exception:
                log.exception("Speculating failed, and is switched off")
                self.close()
                self._proposers = []
                return
        # The likeliest guesses first, for as long as each raises the step's tokens for its cost.
        offers = [(chance, sequence) for sequence in decoding for chance in _chances(sequence.draft.tokens)]
        for chance, sequence in sorted(offers, key=lambda offer: -offer[0])[:room]:
            if chance < MARGIN * self._token_cost.of_next(rows) * tokens / self._token_cost.of_step(rows):
                break
            sequence.draft.scheduled += 1
            tokens, rows = tokens + chance, rows + 1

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
        """A draft stops short of the length at which the RoPE variant changes, as the cached KV is no good there."""
        count = min(
            sequence.request.max_draft_tokens, sequence.request.criterion.max_tokens - sequence.generated - 1, room
        )
        while count > 0 and self._rope_variant(len(sequence.tokens) + count) != sequence.rope_variant:
            count -= 1
        return count


def _chances(draft: list[DraftToken]) -> list[float]:
    """Of each guess being right along with all before it."""
    chances, chance = [], 1.0
    for guess in draft:
        chances.append(chance := chance * guess.chance)
    return chances
