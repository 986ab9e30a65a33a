"""Disk space that is set aside for deleting, as SQLite must write to its log before it can free anything."""

import shutil
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 16 << 20  # overwriting the largest message takes as much log as that message


class Reserve:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "reserve"

    def fill(self) -> None:
        """Unless that would take the last of the disk."""
        with suppress(OSError):
            if not self._path.exists() and shutil.disk_usage(self._path.parent).free > 2 * RESERVE_BYTES:
                self._path.write_bytes(bytes(RESERVE_BYTES))

    def release(self) -> None:
        with suppress(OSError):
            self._path.unlink()
