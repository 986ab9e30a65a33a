"""Reads rows from all over a table that stays on disk. Unlike a mapping, this adds nothing to resident memory."""

import os
from collections.abc import Sequence
from io import FileIO

import numpy as np
from numpy.typing import NDArray


def read_rows(places: Sequence[tuple[FileIO, int]], row_bytes: int) -> NDArray[np.uint8]:
    """`places` has each row's file and start. It moves the files' positions, so use a file on one thread at a time."""
    if hasattr(os, "posix_fadvise"):  # have the disk fetch all the rows at once
        for file, start in places:
            os.posix_fadvise(file.fileno(), start, row_bytes, os.POSIX_FADV_WILLNEED)
    data = np.empty((len(places), row_bytes), np.uint8)
    for row, (file, start) in zip(data, places, strict=True):
        file.seek(start)
        if file.readinto(row.data) != row_bytes:
            raise OSError(f"{file.name} has been cut short")
    return data
