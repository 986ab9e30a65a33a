"""The default store: one SQLite file, for one server."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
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
    Hold,
    Leases,
    Listener,
    Scanned,
    SessionKey,
    Signal,
    Stored,
    StoreUnavailable,
    Summary,
)
from warmchat.store.sqlite.checkpointer import Checkpointer
from warmchat.store.sqlite.database import Database
from warmchat.store.sqlite.reader import Reader

Result = TypeVar("Result")

FILE = "sessions.sqlite"
READING_THREADS = 4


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
        """Does blocking I/O. From async code, use `open`."""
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
        self._checkpointer = Checkpointer(path)
        self._feed = Feed()
        self.leases: Leases = NoLeases()

    @classmethod
    async def open(cls, folder: Path) -> Self:
        return await asyncio.to_thread(cls, folder)

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        applied = await self._call(self._database.append, batch)
        self._checkpointer.note_write()
        for append, done in zip(batch, applied, strict=True):
            if done:
                self._feed.publish(append.key, append.events)
        return applied

    async def load(self, key: SessionKey) -> Stored | None:
        return await self._read(self._reader.load, key)

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        self._feed.add(key, listener)
        for event in await self._read(self._reader.events, key, after):
            listener(event)

    async def unsubscribe(self, key: SessionKey, listener: Listener) -> None:
        self._feed.remove(key, listener)

    async def signal(self, key: SessionKey, signal: Signal) -> None:
        self._feed.publish(key, [signal])

    async def ask_to_forget(self, key: SessionKey) -> None:
        pass

    async def on_forget(self, listener: Callable[[SessionKey], None]) -> None:
        pass

    async def summary(self, key: SessionKey) -> Summary | None:
        return await self._read(self._reader.summary, key)

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        return await self._read(self._reader.summaries, owner, before, limit)

    async def scan(self, owner: str, before: tuple[float, str] | None, words: Sequence[str]) -> list[Scanned]:
        return await self._read(self._reader.scan, owner, before, words)

    async def message(self, key: SessionKey, name: str) -> Message | None:
        return await self._read(self._reader.message, key, name)

    async def complete_index(self) -> None:
        """Opening the file has done so."""

    async def set_metadata(self, key: SessionKey, metadata: dict[str, Any]) -> None:
        await self._call(self._database.set_metadata, key, dump(metadata))

    async def scrub(self) -> None:
        await self._checkpointer.catch_up()
        await self._call(self._database.truncate_log)

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        return await self._read(self._reader.unused_since, time, limit)

    async def rename(self, key: SessionKey, title: str) -> bool:
        return await self._call(self._database.rename, key, title)

    async def delete(self, key: SessionKey, at: int | None = None) -> bool:
        deleted = await self._call(self._database.delete, key, at)
        if deleted:
            await self.signal(key, Signal("deleted"))
        while await self._call(self._database.purge):  # even if not, as this may be the retry of one that failed
            await self._checkpointer.catch_up()
        return deleted

    async def check(self) -> None:
        await self._call(self._database.check)

    async def close(self) -> None:
        await asyncio.to_thread(self._reading_threads.shutdown)
        await asyncio.to_thread(self._checkpointer.close)
        await self._call(self._database.close)
        self._thread.shutdown()
        self._lock.release()

    async def _call(self, query: Callable[..., Result], *arguments: Any) -> Result:
        return await _run(self._thread, query, *arguments)

    async def _read(self, query: Callable[..., Result], *arguments: Any) -> Result:
        return await _run(self._reading_threads, query, *arguments)


async def _run(threads: ThreadPoolExecutor, query: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, query, *arguments)
    except sqlite3.DatabaseError as error:
        raise StoreUnavailable(f"SQLite: {error}") from error
