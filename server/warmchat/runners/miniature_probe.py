"""Checks a runner on a narrow random copy of the model, which covers what only long sequences would show."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.hybrid import MIN_SLOTS
from warmchat.cache.types import StatePlan
from warmchat.errors import Unsuitable
from warmchat.models.reference.forward import reference_logits
from warmchat.models.reference.miniature import Miniature
from warmchat.models.spec.model import ModelSpec
from warmchat.runners.interface import Runner, Segment
from warmchat.runners.probe import PROBE_MEMORY_TOKENS, probe_tokens, relative_errors

MINIATURE_LENGTH = 48  # more than a page, and several of the miniature's windows
MINIATURE_TOLERANCE = 0.02  # for the worst token; 16-bit KV is the only noise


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
