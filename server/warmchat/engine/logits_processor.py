"""What the engine is handed to bend a reply's choices."""

from collections.abc import Sequence
from typing import Protocol

from warmchat.sampling.params import LogitsRow


class LogitsProcessor(Protocol):
    """Its answers depend on the reply that it is shown alone, so guesses, beams and recovery need no care."""

    def apply(self, logits: LogitsRow, reply: Sequence[int]) -> LogitsRow:
        """A changed copy of the logits that follow `reply`."""

    def forced(self, reply: Sequence[int]) -> list[int]:
        """The next tokens, as far as there is no choice."""
