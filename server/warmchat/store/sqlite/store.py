"""The store's methods, each of which runs a query on the writer's thread or on a reading thread."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from warmchat.errors import StartupError, first_line
from warmchat.protocol.messages import Message
from warmchat.store.documents import dump
from warmchat.store.feed import Feed
from warmchat.store.interface import (
    Append,
    DayUsage,
    Erasure,
    Hold,
    Leases,
    Listener,
    Matches,
    Row,
    Scanned,
    SessionKey,
    Signal,
    Stored,
    StoreUnavailable,
    Summary,
)
from warmchat.store.scrubber import Scrubber
from warmchat.store.sqlite.checkpointer import Checkpointer
from warmchat.store.sqlite.database import Database
from warmchat.store.sqlite.reader import Reader
from warmchat.store.sqlite.threads import run_on

Result = TypeVar("Result")

FILE = "sessions.sqlite"
READING_THREADS = 4
SCRUB_SECONDS = 30.0  # how long a deletion waits for readers, such as a backup, to let go of the old pages
START_SCRUB_SECONDS = 10.0  # after which the server starts, and the scrub goes on


class NoLeases:
    """The lock file keeps other servers out, so a stored turn that is not running here can be taken over at once."""

    async def left(self, key: SessionKey) -> float:
        return 0

    async def renew(self, holds: Sequence[Hold]) -> None:
        pass

    async def release(self, holds: Sequence[Hold]) -> None:
        pass

    async def orphans(self) -> list[SessionKey]:
        return []

    async def dismiss(self, key: SessionKey) -> None:
        pass


class SqliteStore:
    def __init__(self, folder: Path) -> None:
        """Does blocking I/O. Use `open`."""
        path = folder / FILE
        self.description = f"SQLite, {path}"
        self._lock = FileLock(folder / "server.lock", thread_local=False)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
            try:
                self._database = Database(path)
            except BaseException:
                self._lock.release()
                raise
        except Timeout:
            raise StartupError(f"another server is using {folder}: stop it, or choose another --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise StartupError(f"cannot open {path}: {first_line(error)}") from error
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._reader, self._reading_threads = Reader(path), ThreadPoolExecutor(READING_THREADS, "sqlite-read")
        self._checkpointer = Checkpointer(path, self._database, self._thread)
        self._scrubber = Scrubber(self._scrub)
        self._feed = Feed()
        self.leases: Leases = NoLeases()

    @classmethod
    async def open(cls, folder: Path) -> Self:
        store = await asyncio.to_thread(cls, folder)
        await store._scrubber.wait(START_SCRUB_SECONDS)  # a kill may have come between an erasure and its scrub
        return store

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        if batch[0].encoded:
            await self._checkpointer.make_room()
        applied = await self._write(self._database.append, batch)
        for append, done in zip(batch, applied, strict=True):
            if done:
                self._feed.publish(append.key, append.events)
        return applied

    async def stage(self, append: Append, rows: list[Row]) -> bool:
        await self._checkpointer.make_room()
        return await self._write(self._database.stage, append, rows)

    async def unstage(self, append: Append) -> None:
        await self._write_with_reserve(self._database.unstage, append.writer)
        await self._purge()

    async def load(self, key: SessionKey) -> Stored | None:
        return await self._read(self._reader.load, key)

    async def last_write(self, key: SessionKey) -> tuple[int, str] | None:
        return await self._read(self._reader.last_write, key)

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        self._feed.add(key, listener)
        for event in await self._read(self._reader.events, key, after):
            listener(event)

    async def unsubscribe(self, key: SessionKey, listener: Listener) -> None:
        self._feed.remove(key, listener)

    async def signal(self, key: SessionKey, signal: Signal) -> None:
        self._feed.publish(key, [signal])

    async def announce(self, erasure: Erasure) -> None:
        pass

    async def on_erasure(self, forget: Callable[[Erasure], Awaitable[None]]) -> None:
        pass

    async def summary(self, key: SessionKey) -> Summary | None:
        return await self._read(self._reader.summary, key)

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        return await self._read(self._reader.summaries, owner, before, limit)

    async def scan(self, owner: str, before: tuple[float, str] | None, words: Sequence[str]) -> list[Scanned]:
        return await self._read(self._reader.scan, owner, before, words)

    async def scan_rest(self, key: SessionKey, words: Sequence[str], rest: str) -> Matches:
        return await self._read(self._reader.scan_rest, key, words, rest)

    async def message(self, key: SessionKey, name: str) -> Message | None:
        return await self._read(self._reader.message, key, name)

    async def complete_index(self) -> None:
        """Opening the file has done so."""

    async def set_metadata(self, key: SessionKey, metadata: dict[str, Any]) -> None:
        await self._write(self._database.set_metadata, key, dump(metadata))

    async def scrub(self, erasures: Sequence[Erasure]) -> None:
        if not await self._scrubber.wait(SCRUB_SECONDS):
            raise StoreUnavailable("SQLite: removed text cannot be overwritten yet, as the file is being read")

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        return await self._read(self._reader.unused_since, time, limit)

    async def session_keys(self, owner: str | None = None) -> list[SessionKey]:
        return await self._read(self._reader.session_keys, owner)

    async def rename(self, key: SessionKey, title: str) -> bool:
        return await self._write(self._database.rename, key, title)

    async def delete(self, key: SessionKey, at: int | None = None) -> bool:
        deleted = await self._write_with_reserve(self._database.delete, key, at)
        if deleted:
            await self.signal(key, Signal("deleted"))
        await self._purge()  # even if not, as this may be the retry of one that failed
        return deleted

    async def add_usage(self, owner: str, usage: DayUsage) -> None:
        await self._write(self._database.add_usage, owner, usage)

    async def restore_usage(self, owner: str, usage: DayUsage) -> None:
        await self._write(self._database.restore_usage, owner, usage)

    async def usage(self, owner: str, since: str = "") -> list[DayUsage]:
        return await self._read(self._reader.usage, owner, since)

    async def usage_owners(self, after: str | None, limit: int) -> list[str]:
        return await self._read(self._reader.usage_owners, after, limit)

    async def delete_usage(self, owner: str) -> None:
        await self._write_with_reserve(self._database.delete_usage, owner)

    async def check(self) -> None:
        await self._write(self._database.check)

    async def close(self) -> None:
        await asyncio.to_thread(self._reading_threads.shutdown)
        await self._scrubber.close()
        await self._checkpointer.stop()
        await run_on(self._thread, self._database.close)
        self._checkpointer.close()
        self._thread.shutdown()
        self._lock.release()

    async def _purge(self) -> None:
        while await self._write_with_reserve(self._database.purge):
            await self._checkpointer.make_room()

    async def _scrub(self) -> None:
        await self._checkpointer.wipe()
        await asyncio.to_thread(self._database.reserve.fill)

    async def _write(self, query: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await run_on(self._thread, query, *arguments)
        finally:  # a query goes on if its caller is cancelled
            self._checkpointer.note_write()

    async def _write_with_reserve(self, query: Callable[..., Result], *arguments: Any) -> Result:
        """For a query that must work on a full disk too."""
        try:
            return await self._write(query, *arguments)
        except StoreUnavailable:
            await run_on(self._thread, self._database.reserve.release)
            await self._checkpointer.empty_log()
            return await self._write(query, *arguments)

    async def _read(self, query: Callable[..., Result], *arguments: Any) -> Result:
        return await run_on(self._reading_threads, query, *arguments)
