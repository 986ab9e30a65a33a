"""Checks a runner against transformers' forward pass before it serves anyone, with a few tokens on the real weights."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.hybrid import MIN_SLOTS
from warmchat.cache.types import CacheKey
from warmchat.errors import Unsuitable
from warmchat.runners.interface import Runner, Segment

PROBE_LENGTH = 24
PROBE_MEMORY_TOKENS = 1024
# The largest error, as a share of the logits' spread. A wrong tensor or mask gives far more.
TOLERANCE = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.15}
QUANTISED_TOLERANCE = 0.15
# Rounded activations turn close choices of experts, and a recurrent state carries each difference to later tokens.
SENSITIVE_TOLERANCE = 0.3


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


def probe_length(*limits: int | None) -> int:
    """The probe stays within each of these lengths, such as the context and the end of the first RoPE variant."""
    return min(PROBE_LENGTH, *(limit or PROBE_LENGTH for limit in limits))


def relative_errors(logits: NDArray[np.float32], expected: NDArray[np.float32]) -> NDArray[np.float32]:
    """One for each row. Adding a constant to a row changes no probability, so it is not an error."""
    errors: NDArray[np.float32] = (logits - expected).std(axis=1) / expected.std(axis=1)
    return errors


def probe(
    runner: Runner,
    expected: NDArray[np.float32],
    lead: Sequence[int] = (),
    quantised_tolerance: float = QUANTISED_TOLERANCE,
) -> None:
    """Raise `Unsuitable` unless the probe's tokens, prefilled in chunks beside another sequence, give `expected`.

    `lead` comes before them, and its logits are not checked.
    """
    tokens = probe_tokens(expected.shape[1], len(expected))
    cache = runner.open_cache(PROBE_MEMORY_TOKENS * runner.token_bytes + MIN_SLOTS * runner.state_bytes)
    sequences = [[*lead, *tokens[::-1]], [*lead, *tokens]]
    allocations = [cache.acquire(sequence, CacheKey(b"probe", str(index))) for index, sequence in enumerate(sequences)]
    rows = []
    length = len(lead) + len(tokens)
    for start, end in itertools.pairwise((0, length // 3, length - 1, length)):
        batch = []
        for sequence, allocation in zip(sequences, allocations, strict=True):
            assert allocation
            states = cache.plan_states(allocation, sequence, range(start, end))
            batch.append(Segment(sequence[start:end], start, allocation.pages, end - start, states=states))
        rows.append(runner.submit(batch).collect()[end - start :])
    check_logits(np.concatenate(rows)[len(lead) :], expected, TOLERANCE.get(runner.precision, quantised_tolerance))


def check_logits(logits: NDArray[np.float32], expected: NDArray[np.float32], tolerance: float) -> None:
    """Raise `Unsuitable` unless the median row is within `tolerance`."""
    error = float(np.median(relative_errors(logits, expected)))
    if not error <= tolerance:
        raise Unsuitable(f"its logits differ from the stock forward pass by {error:.1%}")
