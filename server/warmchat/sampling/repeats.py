"""Finds where a sequence repeats its own start."""

import numba
import numpy as np

from warmchat.sampling.edits import Tokens


@numba.njit(nogil=True, cache=True)
def repeat_lengths(backwards: Tokens) -> Tokens:
    """The Z algorithm: for each place, how many tokens from there on equal those at the start."""
    lengths = np.zeros(len(backwards), np.int32)
    left = right = 0  # of the match that reaches furthest
    for place in range(1, len(backwards)):
        length = min(right - place, lengths[place - left]) if place < right else 0
        while place + length < len(backwards) and backwards[length] == backwards[place + length]:
            length += 1
        lengths[place] = length
        if place + length > right:
            left, right = place, place + length
    return lengths
