"""DRY ("don't repeat yourself"): penalises a token that would extend a run of tokens that has occurred before."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from warmchat.sampling.edits import Tokens

LONGEST_REPEAT = 256  # a longer one counts as this long, which bounds the search for a breaker
LONGEST_BREAKER = 21  # in tokens
LARGEST_PENALTY = 1e30

# For each breaker that begins in this token, the tokens that must follow it. Empty ones if the token holds all of it.
BreakerTails = Callable[[int], Sequence[Sequence[int]]]


@dataclass(frozen=True, slots=True)
class DryParams:
    multiplier: float
    base: float = 1.75
    allowed_length: int = 2
    last_n: int = -1  # how many tokens are searched; -1 is all


class Dry:
    """The penalties are llama.cpp's. They depend only on the tokens that it is given."""

    def __init__(self, params: DryParams, prompt: Sequence[int], breaker_tails: BreakerTails) -> None:
        self._params, self._prompt, self._breaker_tails = params, np.array(prompt, np.int32), breaker_tails
        self.penalties([])  # compiles the search here, and not on the engine's thread

    def penalties(self, reply: Sequence[int]) -> tuple[Tokens, NDArray[np.float32]]:
        """The tokens to penalise after `reply`, each once, and by how much."""
        from warmchat.sampling.repeats import repeat_lengths  # here, as Numba takes 80 MB that an outside engine saves

        params = self._params
        backwards = np.concatenate([np.array(reply[::-1], np.int32), self._prompt[::-1]])
        if params.last_n >= 0:
            backwards = backwards[: params.last_n]
        lengths = repeat_lengths(backwards)[1:]  # each of the repeat that the token at its index followed
        longest = min(LONGEST_REPEAT, lengths.max(initial=0))
        lengths = np.minimum(lengths, self._unbroken_length(backwards, longest))
        places = np.flatnonzero(lengths >= params.allowed_length)
        places = places[np.argsort(-lengths[places], kind="stable")]
        tokens, firsts = np.unique(backwards[places], return_index=True)
        is_penalised = np.array([all(self._breaker_tails(token)) for token in tokens.tolist()], bool)
        excess = lengths[places[firsts]][is_penalised] - params.allowed_length
        with np.errstate(over="ignore"):
            amounts = np.minimum(params.multiplier * np.float64(params.base) ** excess, LARGEST_PENALTY)
        return tokens[is_penalised], amounts.astype(np.float32)

    def _unbroken_length(self, backwards: Tokens, longest: int) -> int:
        """How many tokens have come since the last breaker, up to `longest`."""
        recent = backwards[: longest + LONGEST_BREAKER].tolist()[::-1]
        for after in range(len(recent)):
            following = len(recent) - after
            tails = self._breaker_tails(recent[following - 1])
            if whole := [len(tail) for tail in tails if list(tail) == recent[following : following + len(tail)]]:
                return min(longest, after - max(whole))
        return longest
