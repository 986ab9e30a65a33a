"""Chooses a token from a row of logits, which it never changes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmchat.sampling.edits import LogitEdits
from warmchat.sampling.params import Choice, LogitsRow, SamplingParams
from warmchat.sampling.xtc import excluded_tokens

NOT_FINITE = "the model's logits are not finite"
LOWEST = float(np.finfo(np.float32).min)  # JSON has no infinity


class NoChoice(Exception):
    """The message is fit for the client."""

    def __init__(self, message: str = "the options rule out every token") -> None:
        super().__init__(message)


def _nucleus_floor(logits: LogitsRow, top: float, top_p: float, temperature: float) -> float:
    with np.errstate(over="ignore"):
        weights = np.exp((logits - top) / max(temperature, 1e-30))
    total = weights.sum(dtype=np.float64)
    # Tokens under this weight cannot add up to the part that is cut, so they need no sorting.
    likely = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / len(logits)))
    order = likely[np.argsort(-logits[likely])]
    last = np.searchsorted(np.cumsum(weights[order], dtype=np.float64), top_p * total)
    return float(logits[order[min(int(last), len(order) - 1)]])


def logit_floor(logits: LogitsRow, top: float, sampling: SamplingParams) -> float:
    """The lowest logit left by `top_k`, then `top_p`, then `min_p`: transformers' order."""
    floor, temperature = -np.inf, 1.0 if sampling.temperature_last else sampling.temperature or 1.0
    if 0 < sampling.top_k < len(logits):
        logits = np.partition(logits, -sampling.top_k)[-sampling.top_k :]
        floor = float(logits[0])
    if sampling.top_p < 1:
        floor = _nucleus_floor(logits, top, sampling.top_p, temperature)
    if sampling.min_p > 0:
        floor = max(floor, top + temperature * float(np.log(sampling.min_p)))
    return floor


def logsumexp(logits: LogitsRow) -> float:
    """What is taken from each logit to give its log-probability."""
    if not np.isfinite(top := float(logits.max())):
        raise FloatingPointError(NOT_FINITE)
    return top + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))


def scored(logits: LogitsRow, token: int, sampling: SamplingParams) -> Choice:
    """`token`, with the logprobs and raw logits that `sampling` asks for."""
    row = logits.copy() if sampling.logits else None
    if sampling.logprobs is None:
        return Choice(token, logits=row)
    offset, count = logsumexp(logits), min(sampling.logprobs, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    scores = [(other, float(logits[other]) - offset) for other in best if np.isfinite(logits[other])]
    scores.sort(key=lambda pair: (-pair[1], pair[0]))
    return Choice(token, max(LOWEST, float(logits[token]) - offset), tuple(scores), row)


def choose(logits: LogitsRow, sampling: SamplingParams, position: int, processed: LogitsRow | None = None) -> Choice:
    """`position` counts from the start of the reply. `processed` is a logits processor's output, to draw from."""
    drawn = logits if processed is None else processed
    token = int(drawn.argmax())  # a NaN wins
    top = float(drawn[token])
    if not np.isfinite(top):
        raise NoChoice() if np.isfinite(logits.max()) else FloatingPointError(NOT_FINITE)
    if sampling.temperature == sampling.xtc_probability == 0:
        return scored(logits, token, sampling)
    floor = max(LOWEST, logit_floor(drawn, top, sampling))
    if sampling.xtc_probability and (excluded := excluded_tokens(drawn, floor, sampling, position)):
        drawn = drawn.copy()
        drawn[excluded] = -np.inf
        token = int(drawn.argmax())
    if sampling.temperature > 0:
        from warmchat.sampling.gumbel import gumbel_argmax  # here, as Numba takes 80 MB that an outside engine saves

        token = gumbel_argmax(
            drawn, token, floor, float(sampling.temperature), sampling.seed, position, sampling.noise_keys
        )
    return scored(logits, token, sampling)


class SampleRequest(NamedTuple):
    """How the token is to be chosen from one row of logits."""

    sampling: SamplingParams
    position: int  # in the reply
    edits: Callable[[], LogitEdits] | None = None  # put off, as a grammar's mask takes time. It may raise `NoChoice`.

    def choose(self, logits: LogitsRow) -> Choice:
        return choose(logits, self.sampling, self.position, self.edits().apply(logits) if self.edits else None)
