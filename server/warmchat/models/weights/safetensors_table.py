"""Finds where an embedding table lies in its safetensors files.

The `safetensors` package does not say that, and takes ten times as long to read one row as `DiskTable` does.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warmchat.models.weights.disk_table import FP8, Shard, TableLayout

TYPE_BYTES = {"F32": 4, "F16": 2, "BF16": 2, FP8: 1}  # ggml has the same names for the first three


def table_layout(pieces: Sequence[tuple[Path, str]], scale: float) -> TableLayout:
    """`pieces` are the file and the key of each run of rows, in order."""
    headers, shards = {path: _read_header(path) for path in dict(pieces)}, []
    for path, key in pieces:
        data_start, entries = headers[path]
        entry = entries[key]
        shards.append(Shard(os.fsencode(path.absolute()), data_start + entry["data_offsets"][0], entry["shape"][0]))
    return TableLayout(tuple(shards), entry["shape"][1] * TYPE_BYTES[entry["dtype"]], entry["dtype"], scale)


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the tensors start, and their entries by key."""
    with path.open("rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
        return file.tell(), json.loads(header)
