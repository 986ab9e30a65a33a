"""Draft tokens, and how often a sequence's draft tokens have been accepted."""

from dataclasses import dataclass, field
from typing import NamedTuple

DECAY = 0.97  # per step; a kind that is no longer proposed drifts back to its prior, and so is tried again


class DraftKind(NamedTuple):
    """A class of draft tokens that are about equally likely to be accepted."""

    name: str
    prior: float  # the acceptance rate to assume before any are seen
    parent: "DraftKind | None" = None  # a broader kind, whose rate includes these
    weight: float = 3  # the prior counts as this many observations


class DraftToken(NamedTuple):
    token: int
    kind: DraftKind
    chance: float  # of being accepted, given that those before it are


@dataclass(slots=True)
class AcceptanceRates:
    """A running estimate for each kind."""

    _counts: dict[DraftKind, tuple[float, float]] = field(default_factory=dict)  # accepted, and tried

    def chance(self, kind: DraftKind) -> float:
        accepted, tried = self._counts.get(kind, (0, 0))
        return (accepted + kind.weight * kind.prior) / (tried + kind.weight)

    def record(self, kind: DraftKind, is_match: bool) -> None:
        accepted, tried = self._counts.get(kind, (0, 0))
        self._counts[kind] = (accepted + int(is_match), tried + 1)
        if kind.parent:
            self.record(kind.parent, is_match)

    def decay(self) -> None:
        for kind, (accepted, tried) in self._counts.items():
            self._counts[kind] = (accepted * DECAY, tried * DECAY)


@dataclass(slots=True)
class DraftState:
    """One sequence's state for speculative decoding."""

    tokens: list[DraftToken] = field(default_factory=list)  # proposed for the coming step
    scheduled: int = 0  # how many of those are in the batch
    acceptance: AcceptanceRates = field(default_factory=AcceptanceRates)

    def clear(self) -> None:
        self.tokens = []
        self.scheduled = 0
