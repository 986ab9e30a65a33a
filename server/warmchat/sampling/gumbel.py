"""Gumbel-max sampling. The noise is a hash of seed, position and token id, so there is no generator state to keep."""

import math

import numba
import numpy as np

from warmchat.sampling.params import LogitsRow

# Noise above RARE_NOISE needs a uniform draw above RARE_DRAW, so most tokens are ruled out without a logarithm.
RARE_NOISE = 6.0
RARE_DRAW = math.exp(-math.exp(-RARE_NOISE))


@numba.njit
def _mix(bits: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@numba.njit
def _draw(key: np.uint64, index: int) -> np.uint64:
    bits: np.uint64 = _mix(key + np.uint64(index + 1) * np.uint64(0x9E3779B97F4A7C15))
    return bits


@numba.njit
def _uniform(key: np.uint64, token: int) -> float:
    return (float(np.int64(_draw(key, token) >> np.uint64(12))) + 0.5) / 2.0**52


@numba.njit(nogil=True, cache=True, error_model="numpy")
def gumbel_argmax(logits: LogitsRow, likeliest: int, floor: float, temperature: float, seed: int, position: int) -> int:
    """Sample among the tokens whose logit is at least `floor`."""
    key = _draw(_mix(np.uint64(seed)), position)
    top = np.float64(logits[likeliest])
    chosen, best = likeliest, -math.log(-math.log(_uniform(key, likeliest)))
    for token in range(len(logits)):
        if logits[token] < floor:
            continue
        gap, uniform = top - logits[token], _uniform(key, token)
        if uniform < RARE_DRAW and gap > (RARE_NOISE - best) * temperature:
            continue
        score = -math.log(-math.log(uniform)) - gap / temperature
        if score > best:
            chosen, best = token, score
    return chosen
