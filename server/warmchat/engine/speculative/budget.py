"""Decides whether one more draft token would raise the expected tokens for each unit of time."""

from collections.abc import Iterable
from dataclasses import dataclass

from warmchat.engine.costs import TokenCost
from warmchat.engine.sequence import Sequence
from warmchat.engine.speculative.draft_tokens import DraftToken

MARGIN = 1.1  # a draft token's expected gain must be this many times its cost, as both are estimates


@dataclass(frozen=True, slots=True)
class DraftBudget:
    """What one step can spend on draft tokens. Costs are in units of a step of one token."""

    token_cost: TokenCost
    batch_tokens: int  # without any draft tokens
    decoding: int  # how many sequences are decoding
    max_tokens: dict[Sequence, int]  # the longest draft for each of them

    def is_worthwhile(
        self, sequence: Sequence, earlier: Iterable[DraftToken], chance: float, proposing_cost: float = 0.0
    ) -> bool:
        """Whether to add a token with this `chance` after the `earlier` ones, if every sequence does as this one does.

        `proposing_cost` is the cost of proposing one more token for all of them. Prompts in the batch make a token
        dearer, but do not count as time that it would save: they have to be read anyway.
        """
        count, expected, all_accepted = 0, 1.0, 1.0
        for token in earlier:
            count, all_accepted = count + 1, all_accepted * token.chance
            expected += all_accepted
        tokens = self.batch_tokens + count * self.decoding
        attention = self.token_cost.attention * len(sequence.tokens) * self.decoding
        spent = self.token_cost.of_step((1 + count) * self.decoding) + (1 + count) * attention + count * proposing_cost
        added = self.token_cost.of_next(tokens) * self.decoding + attention + proposing_cost
        return all_accepted * chance >= MARGIN * added * expected / spent
