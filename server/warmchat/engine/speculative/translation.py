"""How a reply's tokens become a draft model's, and the draft model's tokens become draft tokens."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Guess(NamedTuple):
    """One of the target's tokens, as the draft model has written it."""

    token: int
    pieces: range  # which of the draft model's tokens it overlaps


class Translation(Protocol):
    """One reply's. Only the engine's thread calls it."""

    def to_draft_model(self, reply: Sequence[int]) -> list[int] | None:
        """The draft model's tokens for the prompt and the reply so far. None if it cannot continue from there."""

    def to_target(self, pieces: Sequence[int]) -> list[Guess] | None:
        """The target's tokens for what the draft model has added. None if it has ended the reply."""


class SameTokens:
    """For a draft model that has the target's tokenizer, and so reads the very same prompt."""

    def __init__(self, prompt: list[int]) -> None:
        self._prompt = prompt

    def to_draft_model(self, reply: Sequence[int]) -> list[int]:
        return [*self._prompt, *reply]

    def to_target(self, pieces: Sequence[int]) -> list[Guess]:
        return [Guess(token, range(index, index + 1)) for index, token in enumerate(pieces)]
