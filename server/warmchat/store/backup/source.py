"""Reads a store that a server may be using. It takes no lock, and never writes or upgrades the store."""

import sqlite3
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Protocol

from warmchat.errors import StartupError
from warmchat.settings import Settings
from warmchat.store.documents import FORMAT, check_format
from warmchat.store.interface import DayUsage, SessionKey, Stored, StoreUnavailable
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.database import Database
from warmchat.store.sqlite.reader import Reader
from warmchat.store.sqlite.store import FILE


class Source(Protocol):
    """The part of `Store` that a backup needs."""

    async def session_keys(self) -> list[SessionKey]: ...

    async def load(self, key: SessionKey) -> Stored | None: ...

    async def usage_owners(self, after: str | None, limit: int) -> list[str]: ...

    async def usage(self, owner: str) -> list[DayUsage]: ...


class _SqliteSource:
    """Each call is a transaction of its own, as a long one would hold up the server's deletions."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    async def session_keys(self) -> list[SessionKey]:
        return self._reader.session_keys(None)

    async def load(self, key: SessionKey) -> Stored | None:
        return self._reader.load(key)

    async def usage_owners(self, after: str | None, limit: int) -> list[str]:
        return self._reader.usage_owners(after, limit)

    async def usage(self, owner: str) -> list[DayUsage]:
        return self._reader.usage(owner, "")


@contextmanager
def _reader_of(folder: Path) -> Iterator[Reader]:
    """A file in an earlier format is read through an upgraded copy, so that its own version can still open it."""
    if not (path := folder / FILE).is_file():
        raise StartupError(f"there is no {FILE} in {folder}: give the server's --data-dir or --redis-url")
    reader = Reader(path)
    check_format(reader.format() or FORMAT, str(path))
    if reader.has_usage():
        yield reader
        return
    with tempfile.TemporaryDirectory(prefix="backup-", dir=folder) as scratch:
        reader.copy_to(copy := Path(scratch) / FILE)
        Database(copy).close()
        yield Reader(copy)


@asynccontextmanager
async def open_source(settings: Settings) -> AsyncIterator[Source]:
    if settings.redis_url:
        store = RedisStore(settings.redis_url, settings.redis_prefix, settings.lease)
        try:
            await store.check_readable()
            yield store
        finally:
            await store.close()
        return
    try:
        with _reader_of(settings.data_dir) as reader:
            yield _SqliteSource(reader)
    except sqlite3.Error as error:
        raise StoreUnavailable(f"SQLite: {error}") from error
