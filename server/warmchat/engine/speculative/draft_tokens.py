"""Guessed tokens, and how often a reply's guesses have been right."""

from dataclasses import dataclass, field
from typing import NamedTuple

PRIOR_WEIGHT = 3.0
MEMORY = 0.97  # for each step; a kind that is no longer tried drifts back to its prior, and gets tried again


class Kind(NamedTuple):
    """Guesses that are about equally likely to be right."""

    name: str
    prior: float
    wider: "Kind | None" = None  # a kind that counts these too


class DraftToken(NamedTuple):
    token: int
    kind: Kind
    chance: float  # if those before it are right


@dataclass(slots=True)
class AcceptanceRates:
    _counts: dict[Kind, tuple[float, float]] = field(default_factory=dict)  # right, and tried

    def chance(self, kind: Kind) -> float:
        right, tried = self._counts.get(kind, (0, 0))
        return (right + PRIOR_WEIGHT * kind.prior) / (tried + PRIOR_WEIGHT)

    def note(self, kind: Kind, was_right: bool) -> None:
        right, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = (right + was_right, tried + 1)
        if kind.wider:
            self.note(kind.wider, was_right)

    def age(self) -> None:
        self._counts = {kind: (right * MEMORY, tried * MEMORY) for kind, (right, tried) in self._counts.items()}


@dataclass(slots=True)
class DraftState:
    """One sequence's speculative decoding."""

    tokens: list[DraftToken] = field(default_factory=list)  # proposed for the coming step
    scheduled: int = 0  # how many of those are in the batch
    acceptance: AcceptanceRates = field(default_factory=AcceptanceRates)

    def clear(self) -> None:
        self.tokens = []
        self.scheduled = 0
