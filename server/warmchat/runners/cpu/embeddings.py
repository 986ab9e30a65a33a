"""The fused runner's embedding table, which stays on disk, as a chat needs few of its rows."""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from warmchat.runners.cpu.kernels.layout import Floats


class EmbeddingTable:
    """Reads rows with `pread`. A mapping would hold more memory, as Linux maps up to 2 MB around each row used."""

    def __init__(self, path: Path) -> None:
        """`path` is a NumPy file of float16 [token, width]. It may be deleted once it is open."""
        table = np.load(path, mmap_mode="r")
        self._start, self._width, self._row_bytes = table.offset, table.shape[1], table.strides[0]
        self._file = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)

    def rows(self, tokens: Sequence[int]) -> Floats:
        rows = (os.pread(self._file, self._row_bytes, self._start + token * self._row_bytes) for token in tokens)
        return np.frombuffer(b"".join(rows), np.float16).reshape(len(tokens), self._width).astype(np.float32)
