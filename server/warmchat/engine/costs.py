"""What a step costs, in units of a step of one row."""

from dataclasses import dataclass

EARLY_TOKENS = 4


@dataclass(frozen=True, slots=True)
class TokenCost:
    """The first few rows hide behind the wait for the weights. Later ones are bound by arithmetic."""

    early: float = 1.0  # at 1, nothing is worth guessing
    late: float = 1.0

    def of_step(self, rows: int) -> float:
        return 1 + self.early * (min(rows, EARLY_TOKENS) - 1) + self.late * max(0, rows - EARLY_TOKENS)

    def of_next(self, rows: int) -> float:
        return self.early if rows < EARLY_TOKENS else self.late
