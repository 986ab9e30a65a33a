"""Finds a token's n-gram embeddings (see `NgramsSpec`), in tables that stay in the checkpoint's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmchat.errors import Unsuitable
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.streams import NgramsSpec
from warmchat.models.weights.disk_table import LookUpRows

if TYPE_CHECKING:
    from warmchat.models.weights.source import WeightSource

Ints = NDArray[np.int64]

BUFFERS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")


@dataclass(frozen=True)
class NgramHashes:
    multipliers: list[int]  # one for each token of an n-gram
    sizes: list[int]  # of each head's part of the table, in rows
    offsets: list[int]  # where that part starts


@dataclass(frozen=True)
class NgramEmbeddings:
    """Those of one layer."""

    spec: NgramsSpec
    hashes: NgramHashes
    table: LookUpRows

    @classmethod
    def read(cls, source: "WeightSource", spec: NgramsSpec, prefix: str) -> "NgramEmbeddings":
        table = source.open_table(f"{prefix}{spec.table}.weight")
        buffers = [source.tensor(f"{prefix}{spec.hashes}.{name}").numpy() for name in BUFFERS]
        if buffers[0].dtype != np.int64:
            raise Unsuitable(f"the checkpoint's {prefix}{spec.hashes}.{BUFFERS[0]} are not 64-bit integers")
        return cls(spec, NgramHashes(*(each.tolist() for each in buffers)), table)

    def __call__(self, ngrams: Ints) -> NDArray[np.float32]:
        """`ngrams` has a row for each token: that token, and then those before it, latest first."""
        spec = self.spec
        is_cut_off = np.logical_or.accumulate(ngrams[:, 1:] == spec.boundary_token, axis=1)
        tokens = np.hstack([ngrams[:, :1], np.where(is_cut_off, spec.boundary_token, ngrams[:, 1:])])
        hashes = np.bitwise_xor.accumulate(tokens * self.hashes.multipliers, axis=1)[:, 1:].repeat(spec.heads, axis=1)
        rows = hashes % np.array(self.hashes.sizes) + np.array(self.hashes.offsets)
        return self.table(rows.ravel()).reshape(len(ngrams), spec.width)


def open_ngram_embeddings(source: "WeightSource", spec: ModelSpec) -> list[NgramEmbeddings]:
    return [
        NgramEmbeddings.read(source, layer.ngrams, spec.layer_prefix(index))
        for index, layer in enumerate(spec.layers)
        if layer.ngrams
    ]


def ngrams_of(tokens: Sequence[int], earlier: Sequence[int]) -> Ints:
    """As `NgramEmbeddings` takes them. `earlier` are the `length - 1` tokens before these, in their own order."""
    windows = np.lib.stride_tricks.sliding_window_view(np.array([*earlier, *tokens], np.int64), len(earlier) + 1)
    return windows[:, ::-1]
