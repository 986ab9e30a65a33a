"""The checks of a runner against transformers' forward pass, made before it serves anyone.

`probe` runs a few tokens through the real weights. `probe_miniature` covers what only long sequences would show.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.hybrid import MIN_SLOTS
from warmchat.cache.types import CacheKey, StatePlan
from warmchat.errors import Unsuitable
from warmchat.models.reference.forward import reference_logits
from warmchat.models.reference.miniature import Miniature
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.interface import Runner, Segment

PROBE_LENGTH = 24
PROBE_MEMORY_TOKENS = 1024
# The largest error, as a share of the logits' spread. A wrong tensor or mask gives far more.
TOLERANCE = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.15}
QUANTISED_TOLERANCE = 0.15
# Rounded activations turn close choices of experts, and a recurrent state carries each difference to later tokens.
SENSITIVE_TOLERANCE = 0.3

MINIATURE_LENGTH = 48  # more than a page, and several of the miniature's windows
MINIATURE_TOLERANCE = 0.02  # for the worst token; float16 KV is the only noise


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


def miniature_logits(miniature: Miniature) -> NDArray[np.float32]:
    """What `probe_miniature` expects."""
    rows = []
    for segments in _miniature_sequences(miniature.spec):
        tokens = [token for segment in segments for token in segment.tokens]
        positions = [at + segment.rope_offset for segment in segments for at in range(segment.start, segment.end)]
        rows.append(reference_logits(miniature.config, miniature.tensor, tokens, positions))
    return np.concatenate(rows)


def probe_miniature(runner: Runner, spec: ModelSpec, expected: NDArray[np.float32]) -> None:
    """Raise `Unsuitable` unless a paged runner of the miniature with this `spec` gives `expected`. Closes it."""
    try:
        runner.open_cache(PROBE_MEMORY_TOKENS * runner.token_bytes + MIN_SLOTS * runner.state_bytes)
        chunks = itertools.chain.from_iterable(_miniature_sequences(spec))
        segments = [replace(chunk, states=StatePlan(0, {chunk.end: 0})) for chunk in chunks]
        rows = [runner.submit([segment]).collect().copy() for segment in segments]
    finally:
        runner.close()
    error = float(relative_errors(np.concatenate(rows), expected).max())
    if not error <= MINIATURE_TOLERANCE:
        raise Unsuitable(f"past a window or at far positions, its logits differ from transformers' by {error:.1%}")


def check_miniature(config: Any, open_runner: Callable[[Any], Runner]) -> None:
    """`probe_miniature` for a runner that `open_runner` builds on a transformers model."""
    miniature = Miniature(config)
    probe_miniature(open_runner(miniature.torch_model()), miniature.spec, miniature_logits(miniature))


def _miniature_sequences(spec: ModelSpec) -> Iterator[list[Segment]]:
    """One for each RoPE variant, in three chunks, the last of which ends at that variant's last position."""
    for end in filter(None, (spec.long_rope_after, spec.max_positions)):
        size = min(MINIATURE_LENGTH, end) // 3
        tokens, gap = probe_tokens(spec.vocabulary, 3 * size), end - 3 * size
        yield [
            Segment(tokens[start : start + size], start, [1, 0], size, spec.rope_variant(end), rope_offset=offset)
            for start, offset in ((0, 0), (size, gap // 16), (2 * size, gap))
        ]
