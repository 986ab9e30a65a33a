"""Chooses a token from a row of logits, which it never changes."""

import numpy as np
from numpy.typing import NDArray

from warmchat.kernels.gumbel import gumbel_argmax
from warmchat.runners.choices import Choice, Sampling

Row = NDArray[np.float32]
NOT_FINITE = "the model's logits are not finite"


def _nucleus_floor(logits: Row, top: float, sampling: Sampling) -> float:
    with np.errstate(over="ignore"):
        weights = np.exp((logits - top) / max(sampling.temperature, 1e-30))
    total = weights.sum(dtype=np.float64)
    # Tokens under this weight cannot add up to the part that is cut, so they need no sorting.
    likely = np.flatnonzero(weights >= min(1.0, (1 - sampling.top_p) * total / len(logits)))
    order = likely[np.argsort(-logits[likely])]
    last = np.searchsorted(np.cumsum(weights[order], dtype=np.float64), sampling.top_p * total)
    return float(logits[order[min(int(last), len(order) - 1)]])


def logit_floor(logits: Row, top: float, sampling: Sampling) -> float:
    """The lowest logit left by `top_k`, then `top_p`, then `min_p`: transformers' order."""
    floor = -np.inf
    if 0 < sampling.top_k < len(logits):
        logits = np.partition(logits, -sampling.top_k)[-sampling.top_k :]
        floor = float(logits[0])
    if sampling.top_p < 1:
        floor = _nucleus_floor(logits, top, sampling)
    if sampling.min_p > 0:
        floor = max(floor, top + sampling.temperature * float(np.log(sampling.min_p)))
    return floor


def _scored(logits: Row, top: float, token: int, count: int) -> Choice:
    offset = top + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))
    count = min(count, len(logits))
    best = np.argpartition(logits, -count)[-count:].tolist() if count else []
    scores = [(other, float(logits[other]) - offset) for other in best if np.isfinite(logits[other])]
    return Choice(token, float(logits[token]) - offset, tuple(sorted(scores, key=lambda pair: (-pair[1], pair[0]))))


def choose(logits: Row, sampling: Sampling, position: int) -> Choice:
    """`position` counts from the start of the reply."""
    token = int(logits.argmax())  # a NaN wins
    top = float(logits[token])
    if not np.isfinite(top):
        raise FloatingPointError(NOT_FINITE)
    if sampling.temperature > 0:
        floor = logit_floor(logits, top, sampling)
        token = gumbel_argmax(logits, token, floor, float(sampling.temperature), sampling.seed, position)
    return Choice(token) if sampling.logprobs is None else _scored(logits, top, token, sampling.logprobs)
