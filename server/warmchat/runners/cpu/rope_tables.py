"""RoPE's settings, as the kernels take them."""

import numpy as np

from warmchat.models.spec.model import ModelSpec
from warmchat.runners.cpu.kernels.layout import Floats, Ints


def rope_frequencies(spec: ModelSpec) -> Floats:
    """As `Model.frequencies` holds them."""
    longest = max((len(rope.frequencies) for rope in spec.ropes), default=0)
    table = np.zeros((len(spec.ropes), 2, longest), np.float32)
    for variants, rope in zip(table, spec.ropes, strict=True):
        variants[:, : len(rope.frequencies)] = rope.frequencies, rope.long_frequencies
    return table


def rope_axes(spec: ModelSpec) -> Ints:
    """As `Model.rope_axes` holds them."""
    table = np.zeros_like(rope_frequencies(spec)[:, 0], np.int64)
    for axes, rope in zip(table, spec.ropes, strict=True):
        axes[: len(rope.axes)] = rope.axes
    return table
