"""The repetition, presence and frequency penalties of one reply."""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import common_prefix
from warmchat.sampling.edits import LogitEdits, Tokens


class Penalties:
    """It can be asked about any reply, and counts only the tokens that differ from the one before."""

    def __init__(
        self,
        prompt: Sequence[int],
        repetition: float = 1,
        presence: float = 0,
        frequency: float = 0,
        last_n: int = -1,
    ) -> None:
        """The repetition penalty covers `prompt` too. The other two count only the reply's tokens.

        All look only at the `last_n` tokens, unless that is -1.
        """
        self._repetition, self._presence, self._frequency = repetition, np.float32(presence), np.float32(frequency)
        self._last_n, self._prompt = last_n, np.array(prompt if repetition != 1 else [], np.int32)
        if last_n < 0:
            self._prompt = np.unique(self._prompt)
        self._reply: list[int] = []
        self._places: dict[int, int] = {}  # of each of its tokens in the two arrays, which are in order of first use
        self._tokens, self._counts = array("i"), array("f")

    def edits(
        self, reply: list[int], biased: Tokens, biases: NDArray[np.float32], allowed: NDArray[np.uint8] | None
    ) -> LogitEdits:
        """The edits for the token after `reply`. The other arguments are passed on."""
        prompt, tokens, counts = self._covered(reply)
        repeated = np.concatenate([prompt, tokens]) if self._repetition != 1 else tokens[:0]
        counted, deductions = tokens[:0], biases[:0]
        if self._presence or self._frequency:
            counted, deductions = tokens, self._presence + self._frequency * counts
        return LogitEdits(biased, biases, repeated, self._repetition, counted, deductions, allowed)

    def _covered(self, reply: list[int]) -> tuple[Tokens, Tokens, NDArray[np.float32]]:
        """The prompt's tokens that are looked at, and the reply's, each of those once and with its count."""
        if self._last_n < 0:
            self._seek(reply)
            return self._prompt, np.array(self._tokens), np.array(self._counts)
        recent = reply[max(0, len(reply) - self._last_n) :]
        tokens, counts = np.unique(np.array(recent, np.int32), return_counts=True)
        return self._prompt[max(0, len(self._prompt) + len(recent) - self._last_n) :], tokens, counts.astype(np.float32)

    def _seek(self, reply: list[int]) -> None:
        known = self._reply
        kept = len(known) if reply[: len(known)] == known else common_prefix(known, reply)
        while len(known) > kept:
            token = known.pop()
            self._counts[self._places[token]] -= 1
            if not self._counts[-1]:  # that was its first use, so it is the last in the arrays
                del self._places[token], self._tokens[-1], self._counts[-1]
        for token in reply[kept:]:
            known.append(token)
            if self._places.setdefault(token, len(self._tokens)) == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[self._places[token]] += 1
