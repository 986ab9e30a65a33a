"""Looks up rows of an embedding table in its GGUF file, without loading it."""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.weights.gguf.header import TensorEntry
from warmchat.models.weights.gguf.weights import as_floats
from warmchat.models.weights.scattered_rows import read_rows


class GgufTable:
    def __init__(self, entry: TensorEntry) -> None:
        self._entry, self._file = entry, entry.path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def __call__(self, rows: NDArray[np.int64]) -> torch.Tensor:
        """In float32. Only one thread may call it at a time."""
        entry = self._entry
        row_bytes = entry.size // entry.shape[0]
        stored = read_rows([(self._file, entry.start + row * row_bytes) for row in rows.tolist()], row_bytes)
        return torch.from_numpy(as_floats(stored, entry.type))
