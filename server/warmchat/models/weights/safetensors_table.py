"""Looks up rows of an embedding table in its safetensors files, without mapping or loading it."""

import json
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from warmchat.models.weights.scattered_rows import read_rows

TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F8_E4M3": torch.float8_e4m3fn}


class _Shard(NamedTuple):
    file: int  # its index among the open files
    start: int  # in bytes
    rows: int


class SafetensorsTable:
    """The `safetensors` package does not say where a tensor lies, and takes ten times as long to read one row."""

    def __init__(self, shards: Sequence[tuple[Path, str]], scale: float = 1.0) -> None:
        """`shards` are the file and the key of each run of rows, in order."""
        paths = list(dict.fromkeys(path for path, _ in shards))
        self._files, self._scale = [path.open("rb", buffering=0) for path in paths], scale
        for file in self._files:
            weakref.finalize(self, file.close)
        headers = [file.read(int.from_bytes(file.read(8), "little")) for file in self._files]
        entries = [json.loads(header) for header in headers]
        self._shards = []
        for path, key in shards:
            entry = entries[file_index := paths.index(path)][key]
            start = 8 + len(headers[file_index]) + entry["data_offsets"][0]
            self._shards.append(_Shard(file_index, start, entry["shape"][0]))
        self._type = TYPES[entry["dtype"]]
        self._row_bytes = entry["shape"][1] * self._type.itemsize
        self._first_rows = np.cumsum([0, *(shard.rows for shard in self._shards)])

    def __call__(self, rows: NDArray[np.int64]) -> torch.Tensor:
        """In float32. Only one thread may call it at a time."""
        indices = np.searchsorted(self._first_rows, rows, side="right") - 1
        offsets = (rows - self._first_rows[indices]) * self._row_bytes
        shards = (self._shards[index] for index in indices.tolist())
        places = [
            (self._files[shard.file], shard.start + at) for shard, at in zip(shards, offsets.tolist(), strict=True)
        ]
        return torch.from_numpy(read_rows(places, self._row_bytes)).view(self._type).float() * self._scale
