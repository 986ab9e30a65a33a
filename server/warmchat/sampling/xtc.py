"""XTC ("exclude top choices"): now and then, rules out all likely tokens but the least likely of them."""

import struct

import numpy as np
import xxhash

from warmchat.sampling.params import LogitsRow, SamplingParams

HIGHEST_THRESHOLD = 0.5  # above it, there cannot be two likely tokens


def coin(seed: int, position: int) -> float:
    """A uniform draw for this position of a reply, which is independent of its tokens' noise."""
    return xxhash.xxh3_64_intdigest(struct.pack("<qq", seed, position)) / 2**64


def excluded_tokens(logits: LogitsRow, floor: float, sampling: SamplingParams, position: int) -> list[int]:
    """As in llama.cpp, a token's probability is its share among those that reach `floor`, at a temperature of 1."""
    if sampling.xtc_threshold > HIGHEST_THRESHOLD or coin(sampling.seed, position) > sampling.xtc_probability:
        return []
    tokens = np.flatnonzero(logits >= floor)
    weights = np.exp(logits[tokens] - logits.max())
    likely = tokens[weights >= sampling.xtc_threshold * weights.sum(dtype=np.float64)]
    excluded: list[int] = np.delete(likely, logits[likely].argmin()).tolist() if len(likely) else []
    return excluded
