"""The engine's view of a logits processor: penalties, biases and grammars."""

from collections.abc import Sequence
from typing import Protocol

from warmchat.sampling.params import LogitsRow


class LogitsProcessor(Protocol):
    """Its results depend only on its arguments, so draft tokens, beams and resumed replies need no special care."""

    def apply(self, logits: LogitsRow, reply: Sequence[int]) -> LogitsRow:
        """Process the logits that follow `reply`, without changing them in place."""

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The tokens that must come after `reply`, up to the first position that has a choice."""
