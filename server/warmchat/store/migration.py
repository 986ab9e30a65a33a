"""`warmchat migrate`: copies the sessions and the usage of a SQLite store into Redis."""

import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path

from warmchat.errors import StartupError
from warmchat.store.interface import SessionKey, StoreUnavailable
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import FILE, SqliteStore


@dataclass(slots=True)
class Tally:
    copied: int = 0
    already_there: int = 0
    different: list[SessionKey] = field(default_factory=list)  # Redis has a different session with this key
    damaged: list[SessionKey] = field(default_factory=list)  # not copied


async def migrate(folder: Path, url: str, prefix: str) -> Tally:
    """Nothing is removed or overwritten on either side, so it can be run again after any failure."""
    if not (folder / FILE).is_file():
        raise StartupError(f"there is no {FILE} in {folder}: choose the server's --data-dir")
    tally = Tally()
    async with AsyncExitStack() as stores:
        source = await SqliteStore.open(folder)
        stores.push_async_callback(source.close)
        target = await RedisStore.open(url, prefix)
        stores.push_async_callback(target.close)
        try:
            for key in await source.session_keys():
                stored = await source.load(key)
                if stored and stored.damaged:
                    tally.damaged.append(key)
                    continue
                is_new = stored is not None and await target.put(key, stored)
                if await target.load(key) != stored:
                    tally.different.append(key)
                elif is_new:
                    tally.copied += 1
                else:
                    tally.already_there += 1
            for owner in await source.usage_owners(None, sys.maxsize):
                for day in await source.usage(owner):
                    await target.restore_usage(owner, day)
        except StoreUnavailable as error:
            raise StartupError(f"stopped after {tally.copied} sessions, and can be run again: {error}") from None
    return tally
