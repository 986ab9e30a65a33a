"""Copies SQLite's write-ahead log into the database on a thread of its own, so that no append waits for the disk."""

import asyncio
import sqlite3
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

INTERVAL_SECONDS = 1.0


class Checkpointer:
    """Use it on the event loop."""

    def __init__(self, path: Path) -> None:
        self._uri = f"{path.resolve().as_uri()}?mode=rw"
        self._thread = ThreadPoolExecutor(1, "sqlite-checkpoint")
        self._latest: Future[None] | None = None
        self._due_at = time.monotonic() + INTERVAL_SECONDS

    def note_write(self) -> None:
        if time.monotonic() >= self._due_at and (self._latest is None or self._latest.done()):
            self._latest, self._due_at = self._thread.submit(self._checkpoint), time.monotonic() + INTERVAL_SECONDS

    async def catch_up(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._checkpoint))

    def close(self) -> None:
        self._thread.shutdown()

    def _checkpoint(self) -> None:
        """A failure loses nothing, and the writer reports a disk that is full."""
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(self._uri, uri=True)) as db:
            for _ in range(2):  # the log starts again only once it is all copied, and the second pass is short
                db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
