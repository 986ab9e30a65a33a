"""Decides when a reply ends."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

Reason = Literal["stop", "length", "cancelled", "error"]


@dataclass(slots=True)
class StoppingCriterion:
    """Belongs to one reply. Any thread may interrupt it, and the engine checks before every step."""

    max_tokens: int
    end_tokens: Collection[int] = ()
    interrupted: bool = False

    def interrupt(self) -> None:
        self.interrupted = True

    def after(self, token: int, generated: int) -> Reason | None:
        """Why the reply ends at `token`, if it does. `generated` includes that token."""
        if token in self.end_tokens:
            return "stop"
        return "length" if generated >= self.max_tokens else None
