"""Looks after SQLite's write-ahead log: syncs it, copies it into the database, and wipes what a deletion leaves.

Whatever may wait for the disk runs on other threads than the writer's, so that replies do not wait for it.
"""

import asyncio
import logging
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from warmchat.store.interface import StoreUnavailable
from warmchat.store.sqlite.database import LOG_BYTES, Database
from warmchat.store.sqlite.stale_bytes import StaleBytes
from warmchat.store.sqlite.threads import run_on

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5  # after a commit, which leaves the disk as long again to finish within a second
# The log starts again only if it has all been copied between two commits. If it grows to this size all the same, the
# writer is paused for that. On a full disk, the reserve must make up for what is in the log.
MAX_LOG_BYTES = 12 << 20
RETRY_SECONDS = 0.25
ZEROING_SECONDS = 0.01  # in one pause of the writer


class Checkpointer:
    """Use it on the event loop."""

    def __init__(self, path: Path, database: Database, writer: ThreadPoolExecutor) -> None:
        self._uri, self._log = f"{path.resolve().as_uri()}?mode=rw", Path(f"{path.resolve()}-wal")
        self._database, self._writer = database, writer
        self._stale = StaleBytes(path, self._log)
        self._copier, self._syncer = ThreadPoolExecutor(1, "sqlite-checkpoint"), ThreadPoolExecutor(1, "sqlite-sync")
        self._lock = asyncio.Lock()  # held for a checkpoint, and for any use of `_stale`
        self._is_synced = True
        self._syncing: asyncio.Task[None] | None = None
        self._shortening: asyncio.Task[None] | None = None

    def note_write(self) -> None:
        self._is_synced = False
        if not _is_running(self._syncing):
            self._syncing = asyncio.create_task(self._sync_while_written())
        if not _is_running(self._shortening) and self._log_bytes() > LOG_BYTES:
            self._shortening = asyncio.create_task(self._shorten())

    async def make_room(self) -> None:
        """A large write waits here for any checkpoint that is under way, so that it cannot outrun the disk."""
        if self._shortening:
            await asyncio.wait([self._shortening])

    async def empty_log(self) -> None:
        async with self._lock:
            await run_on(self._copier, self._copy_log)
            await run_on(self._writer, self._truncate_log)

    async def wipe(self) -> None:
        """Leave no copy of a deleted row in either file. Raises `StoreUnavailable` if readers prevent that."""
        has_more = True
        while has_more:
            async with self._lock:
                has_more = await run_on(self._copier, self._stale.inspect_some_pages)
        is_clean = False
        while not is_clean:
            async with self._lock:
                await run_on(self._copier, self._copy_log)
                is_clean = await run_on(self._writer, self._zero_some_pages)
                await run_on(self._copier, self._stale.sync)

    async def stop(self) -> None:
        if tasks := [task for task in (self._syncing, self._shortening) if task]:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        with suppress(StoreUnavailable):
            await run_on(self._syncer, self._sync_log)
        for threads in (self._copier, self._syncer):
            await asyncio.to_thread(threads.shutdown)

    def close(self) -> None:
        """Call it after `stop`, once the database has been closed."""
        self._stale.close()

    async def _sync_while_written(self) -> None:
        while not self._is_synced:
            await asyncio.sleep(SYNC_SECONDS)
            self._is_synced = True
            try:
                await run_on(self._syncer, self._sync_log)
            except StoreUnavailable as error:
                log.error("The latest sessions could not be synced to the disk: %s", error)

    async def _shorten(self) -> None:
        try:
            async with self._lock:
                await run_on(self._copier, self._copy_log)
                if self._log_bytes() > MAX_LOG_BYTES:
                    await run_on(self._writer, self._truncate_log)
        except StoreUnavailable:  # that loses nothing, and the writer reports a disk that is full
            await asyncio.sleep(RETRY_SECONDS)

    def _log_bytes(self) -> int:
        try:
            return self._log.stat().st_size
        except OSError:
            return 0

    def _sync_log(self) -> None:
        with self._log.open("r+b", buffering=0) as file:  # SQLite holds no lock on it that closing would drop
            os.fsync(file.fileno())

    def _copy_log(self) -> None:
        """Copy the log while the writer goes on. The second pass is short, so it is likely to reach the end."""
        with (
            closing(sqlite3.connect(self._uri, uri=True)) as db,
            closing(sqlite3.connect(self._uri, uri=True)) as reader,
        ):
            for _ in range(2):
                # An open read keeps the writer from starting the log again before its frames have been inspected.
                reader.execute("BEGIN")
                reader.execute("PRAGMA user_version").fetchone()
                _, _, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
                self._stale.inspect_log(copied)
                reader.rollback()

    def _truncate_log(self) -> None:
        """Runs on the writer's thread."""
        is_copied, frames = self._database.checkpoint()
        self._stale.inspect_log(frames)
        if not (is_copied and self._database.truncate_log()):
            raise StoreUnavailable("SQLite: the log cannot be emptied while it is being read")

    def _zero_some_pages(self) -> bool:
        """Runs on the writer's thread, and returns whether no stale bytes are left."""
        self._truncate_log()
        with self._database.transaction():  # so that no other process writes, or has anything to checkpoint
            if self._log_bytes():
                return False
            self._stale.zero(ZEROING_SECONDS)
        self._database.drop_cached_pages()  # or the writer would write their stale bytes again
        return not self._stale.pages


def _is_running(task: asyncio.Task[None] | None) -> bool:
    return task is not None and not task.done()
