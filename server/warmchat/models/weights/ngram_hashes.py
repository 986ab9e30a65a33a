"""Finds a token's n-gram embeddings (see `NgramsSpec`), in tables that stay in the checkpoint's files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import Unsuitable
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.streams import NgramsSpec

if TYPE_CHECKING:
    from warmchat.models.weights.source import WeightSource

Ints = NDArray[np.int64]

BUFFERS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


class NgramEmbeddings:
    """Those of one layer."""

    def __init__(self, source: "WeightSource", ngrams: NgramsSpec, prefix: str) -> None:
        self._ngrams, self._look_up = ngrams, source.open_table(f"{prefix}{ngrams.table}.weight")
        self._multipliers, self._sizes, self._offsets = (
            source.tensor(f"{prefix}{ngrams.hashes}.{name}").numpy() for name in BUFFERS
        )
        if self._multipliers.dtype != np.int64:
            raise Unsuitable(f"the checkpoint's {prefix}{ngrams.hashes}.{BUFFERS[0]} are not 64-bit integers")

    def __call__(self, ngrams: Ints) -> NDArray[np.float32]:
        """`ngrams` has a row for each token: that token, and then those before it, latest first."""
        spec = self._ngrams
        is_cut_off = np.logical_or.accumulate(ngrams[:, 1:] == spec.boundary_token, axis=1)
        tokens = np.hstack([ngrams[:, :1], np.where(is_cut_off, spec.boundary_token, ngrams[:, 1:])])
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, axis=1)[:, 1:].repeat(spec.heads, axis=1)
        rows = hashes % self._sizes + self._offsets
        return self._look_up(rows.ravel()).numpy().reshape(len(ngrams), spec.width)


def open_ngram_embeddings(source: "WeightSource", spec: ModelSpec) -> list[NgramEmbeddings]:
    layers = enumerate(spec.layers)
    return [NgramEmbeddings(source, layer.ngrams, spec.layer_prefix(index)) for index, layer in layers if layer.ngrams]


def ngrams_of(tokens: Sequence[int], earlier: Sequence[int]) -> Ints:
    """As `NgramEmbeddings` takes them. `earlier` are the `length - 1` tokens before these, in their own order."""
    windows = np.lib.stride_tricks.sliding_window_view(np.array([*earlier, *tokens], np.int64), len(earlier) + 1)
    return windows[:, ::-1]
