"""Gumbel-max sampling. The noise is a hash of the seed, the position and a key, so there is no generator state.

A token's key is a hash of its bytes, so that two models with different vocabularies draw the same noise for the same
text. Without `keys`, it is the token's id.
"""

import math

import numba
import numpy as np

from warmchat.sampling.params import LogitsRow, NoiseKeys

# Noise above RARE_NOISE needs a uniform draw above RARE_DRAW, so most tokens are ruled out without a logarithm.
RARE_NOISE = 6.0
RARE_DRAW = math.exp(-math.exp(-RARE_NOISE))
WIDEST_GAP = 12.0  # a draft model skips a token that is this far behind its two best, in units of the temperature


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
def _uniform(key: np.uint64, token: int, keys: NoiseKeys | None) -> float:
    bits = _draw(key, token) if keys is None else _draw(key, keys[token])
    return (float(np.int64(bits >> np.uint64(12))) + 0.5) / 2.0**52


@numba.njit(nogil=True, cache=True, error_model="numpy")
def gumbel_argmax(
    logits: LogitsRow,
    likeliest: int,
    floor: float,
    temperature: float,
    seed: int,
    position: int,
    keys: NoiseKeys | None,
) -> int:
    """Sample among the tokens whose logit is at least `floor`."""
    key = _draw(_mix(np.uint64(seed)), position)
    top = np.float64(logits[likeliest])
    chosen, best = likeliest, -math.log(-math.log(_uniform(key, likeliest, keys)))
    for token in range(len(logits)):
        if logits[token] < floor:
            continue
        gap, uniform = top - logits[token], _uniform(key, token, keys)
        if uniform < RARE_DRAW and gap > (RARE_NOISE - best) * temperature:
            continue
        score = -math.log(-math.log(uniform)) - gap / temperature
        if score > best:
            chosen, best = token, score
    return chosen


@numba.njit(nogil=True, cache=True, error_model="numpy")
def gumbel_two_best(
    logits: LogitsRow, temperature: float, seed: int, position: int, keys: NoiseKeys | None
) -> tuple[int, int, float]:
    """A draft model's first and second choices, and by how much of a logit the first has won, noise included."""
    key = _draw(_mix(np.uint64(seed)), position)
    first, second, best, next_best = 0, 0, -np.inf, -np.inf
    for token in range(len(logits)):
        score = np.float64(logits[token])
        if not score > next_best - WIDEST_GAP * temperature:
            continue
        if temperature > 0:
            uniform = _uniform(key, token, keys)
            if uniform < RARE_DRAW and score < next_best - RARE_NOISE * temperature:
                continue
            score -= temperature * math.log(-math.log(uniform))
        if score > best:
            first, second, best, next_best = token, first, score, best
        elif score > next_best:
            second, next_best = token, score
    return first, second, best - next_best
