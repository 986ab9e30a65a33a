"""A short check of a runner against the stock forward pass, made before it serves anyone."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.interface import CacheKey
from warmchat.errors import Unsuitable
from warmchat.runners.interface import Runner, Segment

PROBE_LENGTH = 24
PROBE_MEMORY_TOKENS = 1024
# The largest error, as a share of the logits' spread. A wrong position or mask gives far more.
TOLERANCE = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.15, "int8": 0.15}


@contextmanager
def closed_on_failure(runner: Runner) -> Iterator[None]:
    try:
        yield
    except Exception:
        runner.close()
        raise


def probe_tokens(vocabulary: int, length: int) -> list[int]:
    # Low ids are the common words of most vocabularies.
    return [(index * 7919 + 313) % min(vocabulary, 4000) for index in range(length)]


def relative_error(logits: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """For the median row. Adding a constant to a row changes nothing, so it does not count."""
    return float(np.median((logits - expected).std(axis=1) / expected.std(axis=1)))


def probe(runner: Runner, expected: NDArray[np.float32], state_bytes: int = 0, lead: Sequence[int] = ()) -> None:
    """Raise `Unsuitable` unless the probe's tokens, read in chunks beside another sequence, give `expected`.

    `lead` is read before them, and its logits are not checked.
    """
    tokens = probe_tokens(expected.shape[1], len(expected))
    cache = runner.open_cache(PROBE_MEMORY_TOKENS * runner.token_bytes + 2 * state_bytes)
    sequences = [[*lead, *tokens[::-1]], [*lead, *tokens]]
    allocations = [cache.acquire(sequence, CacheKey(b"probe", str(index))) for index, sequence in enumerate(sequences)]
    rows = []
    length = len(lead) + len(tokens)
    for start, end in itertools.pairwise((0, length // 3, length - 1, length)):
        batch = [
            Segment(sequence[start:end], start, allocation.pages, logits=end - start)
            for sequence, allocation in zip(sequences, allocations, strict=True)
            if allocation
        ]
        rows.append(runner.submit(batch).collect()[end - start :])
    error = relative_error(np.concatenate(rows)[len(lead) :], expected)
    if not error <= TOLERANCE[runner.precision]:
        raise Unsuitable(f"its logits differ from the stock forward pass by {error:.1%}")
