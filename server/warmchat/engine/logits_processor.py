"""The engine's view of a logits processor: penalties, biases and grammars."""

from collections.abc import Sequence
from typing import Protocol

from warmchat.sampling.edits import LogitEdits


class LogitsProcessor(Protocol):
    """Its results depend only on its arguments, so draft tokens, beams and resumed replies need no special care."""

    def edits(self, reply: list[int]) -> LogitEdits:
        """For the logits that follow `reply`. Raises `NoChoice` if that has left its grammar."""

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens that must come after `reply`, up to the first position that has a choice."""
