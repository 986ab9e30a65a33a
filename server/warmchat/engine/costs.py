"""A model of how long a step takes, in units of a step of one token."""

from dataclasses import dataclass

EARLY_TOKENS = 4


@dataclass(frozen=True, slots=True)
class TokenCost:
    """What one more token adds to a step.

    Up to `EARLY_TOKENS`, a step is bound by memory bandwidth, so tokens are cheap. Later ones are bound by compute.
    """

    early: float = 1.0  # at 1, no draft token is worth verifying
    late: float = 1.0

    def of_step(self, batch_tokens: int) -> float:
        return 1 + self.early * (min(batch_tokens, EARLY_TOKENS) - 1) + self.late * max(0, batch_tokens - EARLY_TOKENS)

    def of_next(self, batch_tokens: int) -> float:
        """The cost of adding a token to a batch of this size."""
        return self.early if batch_tokens < EARLY_TOKENS else self.late
