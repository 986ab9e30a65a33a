"""The fused runner's embedding table, which stays on disk, as a chat needs few of its rows."""

import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from warmchat.runners.cpu.kernels.layout import Floats


class EmbeddingTable:
    """Reads rows from the file. A mapping would hold more memory, as Linux maps up to 2 MB around each row used."""

    def __init__(self, path: Path) -> None:
        """`path` is a NumPy file of float16 [token, width]. It may be deleted once it is open."""
        table = np.load(path, mmap_mode="r")
        self._start, self._width, self._row_bytes = table.offset, table.shape[1], table.strides[0]
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def rows(self, tokens: Sequence[int]) -> Floats:
        """Only one thread may read, as the file has one position."""
        rows = np.empty((len(tokens), self._width), np.float16)
        for row, token in zip(rows, tokens, strict=True):
            self._file.seek(self._start + token * self._row_bytes)
            self._file.readinto(row.data)
        return rows.astype(np.float32)
