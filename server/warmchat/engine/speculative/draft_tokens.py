"""Draft tokens, and how often a sequence's draft tokens have been accepted."""

from dataclasses import dataclass, field
from typing import NamedTuple

from warmchat.runners.interface import HiddenState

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
    second: "DraftToken | None" = None  # the next best guess for the same position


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

    def judge(self, guess: DraftToken, token: int) -> bool:
        """Record whether the guess and its second were the chosen `token`, and return whether the guess was."""
        if guess.second:
            self.record(guess.second.kind, guess.second.token == token)
        self.record(guess.kind, guess.token == token)
        return guess.token == token

    def decay(self) -> None:
        for kind, (accepted, tried) in self._counts.items():
            self._counts[kind] = (accepted * DECAY, tried * DECAY)


@dataclass(slots=True)
class DraftState:
    """One sequence's state for speculative decoding."""

    tokens: list[DraftToken] = field(default_factory=list)  # proposed for the coming step
    scheduled: int = 0  # how many of those are in the batch
    leaves: list[int] = field(default_factory=list)  # indexes of the tokens whose `second` is in the batch too
    hidden: HiddenState | None = None  # from whose logits the newest token was chosen, for a draft head
    acceptance: AcceptanceRates = field(default_factory=AcceptanceRates)

    @property
    def in_batch(self) -> list[int]:
        """The scheduled tokens, and then the leaves."""
        seconds = (self.tokens[index].second for index in self.leaves)
        return [each.token for each in (*self.tokens[: self.scheduled], *seconds) if each]

    def path(self, row: int) -> list[int]:
        """The draft tokens that a row of the step's logits follows. Row 0 follows none, and the rest are `in_batch`."""
        if row <= self.scheduled:
            return self.in_batch[:row]
        return [*self.in_batch[: self.leaves[row - self.scheduled - 1]], self.in_batch[row - 1]]

    def unschedule(self) -> None:
        self.scheduled, self.leaves = 0, []

    def clear(self) -> None:
        self.tokens = []
        self.unschedule()
