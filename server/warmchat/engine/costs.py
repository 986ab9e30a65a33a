"""A model of how long a step takes, in units of a step of one token."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TokenCost:
    """The measured costs of steps of some sizes. It is linear between them, and beyond the last.

    A small step is bound by memory bandwidth, so its further tokens are cheap. A large one is bound by compute.
    """

    sizes: tuple[int, ...] = (1, 2)
    costs: tuple[float, ...] = (1.0, 2.0)  # at this default, no draft token is worth verifying
    attention: float = 0.0  # what a token adds for each earlier token that it attends to

    @property
    def marginal(self) -> float:
        """What one more token adds to a large step."""
        return self.of_next(self.sizes[-1])

    def of_step(self, batch_tokens: int) -> float:
        end = min(max(1, bisect.bisect_left(self.sizes, batch_tokens)), len(self.sizes) - 1)
        slope = (self.costs[end] - self.costs[end - 1]) / (self.sizes[end] - self.sizes[end - 1])
        return self.costs[end] + slope * (batch_tokens - self.sizes[end])

    def of_next(self, batch_tokens: int) -> float:
        """The cost of adding a token to a batch of this size."""
        return self.of_step(batch_tokens + 1) - self.of_step(batch_tokens)
