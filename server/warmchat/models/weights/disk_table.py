"""Looks up rows of an embedding table that stays in the model's own files. It needs no torch.

Unlike a mapping, reading the rows adds nothing to resident memory.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import FileIO

import numpy as np
from numpy.typing import NDArray

LookUpRows = Callable[[NDArray[np.int64]], NDArray[np.float32]]

FP8 = "F8_E4M3"


@dataclass(frozen=True)
class Shard:
    path: bytes  # as a file's name need not be Unicode
    start: int  # in bytes
    rows: int


@dataclass(frozen=True)
class TableLayout:
    shards: tuple[Shard, ...]  # in the order of their rows
    row_bytes: int
    type: str  # `FP8`, or the name of a ggml type
    scale: float = 1.0


class DiskTable:
    def __init__(self, layout: TableLayout) -> None:
        self.layout = layout
        self._files = {path: FileIO(path) for path in {shard.path for shard in layout.shards}}
        for file in self._files.values():
            weakref.finalize(self, file.close)
        self._first_rows = np.cumsum([0, *(shard.rows for shard in layout.shards)])

    def __call__(self, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        """Only one thread may call it at a time, as it moves the files' positions."""
        layout = self.layout
        indices = np.searchsorted(self._first_rows, rows, side="right") - 1
        offsets = (rows - self._first_rows[indices]) * layout.row_bytes
        shards = (layout.shards[index] for index in indices.tolist())
        places = [
            (self._files[shard.path], shard.start + at) for shard, at in zip(shards, offsets.tolist(), strict=True)
        ]
        stored = _read_rows(places, layout.row_bytes).ravel()  # gguf's `dequantize` is slow over many short rows
        return _as_floats(stored, layout.type).reshape(len(rows), -1) * np.float32(layout.scale)


def _read_rows(places: Sequence[tuple[FileIO, int]], row_bytes: int) -> NDArray[np.uint8]:
    if hasattr(os, "posix_fadvise"):  # have the disk fetch all the rows at once
        for file, start in places:
            os.posix_fadvise(file.fileno(), start, row_bytes, os.POSIX_FADV_WILLNEED)
    data = np.empty((len(places), row_bytes), np.uint8)
    for row, (file, start) in zip(data, places, strict=True):
        file.seek(start)
        if file.readinto(row.data) != row_bytes:
            raise OSError(f"{os.fsdecode(file.name)} has been cut short")
    return data


def _as_floats(stored: NDArray[np.uint8], kind: str) -> NDArray[np.float32]:
    if kind in ("F32", "F16"):
        return stored.view(np.float32 if kind == "F32" else np.float16).astype(np.float32)
    if kind == "BF16":
        return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind == FP8:
        return _from_fp8(stored)
    from gguf import GGMLQuantizationType, dequantize  # here, as the GPU's tests run without this package

    return dequantize(stored, GGMLQuantizationType[kind])


def _from_fp8(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    """NumPy has no FP8. Its bits, moved to their places in a float16, are its value over 256."""
    bits = codes.astype(np.uint16)
    halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16)
    return halves.astype(np.float32) * np.float32(256)
