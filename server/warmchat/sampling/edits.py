"""What a turn's biases, penalties, bans and grammar do to one row of logits, as data that a device can apply too."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from warmchat.sampling.params import LogitsRow

Tokens = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class LogitEdits:
    """The fields apply in order, which is transformers'."""

    biased: Tokens  # each once
    biases: NDArray[np.float32]  # minus infinity is a ban
    repeated: Tokens  # one that is listed twice is penalised once
    repetition_penalty: float
    counted: Tokens  # each once
    deductions: NDArray[np.float32]
    allowed: NDArray[np.uint8] | None = None  # a bit for each token, the lowest first

    def with_deductions(self, tokens: Tokens, amounts: NDArray[np.float32]) -> "LogitEdits":
        """These are added to its own."""
        counted, places = np.unique(np.concatenate([self.counted, tokens]), return_inverse=True)
        totals = np.bincount(places, np.concatenate([self.deductions, amounts]))
        return replace(self, counted=counted, deductions=totals.astype(np.float32))

    def apply(self, logits: LogitsRow) -> LogitsRow:
        """Returns a copy."""
        row, penalty = logits.copy(), np.float32(self.repetition_penalty)
        row[self.biased] += self.biases
        seen = row[self.repeated]
        row[self.repeated] = np.where(seen < 0, seen * penalty, seen / penalty)
        row[self.counted] -= self.deductions
        if self.allowed is not None:
            np.putmask(row, np.unpackbits(self.allowed, count=len(row), bitorder="little") == 0, -np.inf)
        return row
