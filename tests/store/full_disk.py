"""Fills the small file system that it is given, and then reads and deletes. `test_faults.py` runs it."""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from warmchat.store.interface import Append, Event, Meta, SessionKey, StoreUnavailable
from warmchat.store.sqlite.store import SqliteStore


async def add(store, name, count, size):
    for seq in range(1, count + 1):
        message = {"id": str(seq), "parent": "root", "turn": "t", "role": "user", "content": name * size}
        event = Event(seq, "w", {"type": "turn.done", "turn": "t", "message": message})
        append = Append(SessionKey("me", name), "w", seq - 1, [event], True, "", Meta("m", 0, 0), [message], {}, seq)
        assert await store.append([append]) == [True]


def fill(folder):
    with suppress(OSError), (folder / "filler").open("ab", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))


async def main(folder):
    store = await SqliteStore.open(folder)
    await add(store, "§", 8, 2_000_000)
    await add(store, "b", 1, 10)
    await store.close()  # which empties the log, so that it has no room of its own
    store = await SqliteStore.open(folder)
    fill(folder)
    with pytest.raises(StoreUnavailable):
        await add(store, "c", 1, 100_000)
    assert len(await store.summaries("me", None, 10)) == 2
    assert len((await store.load(SessionKey("me", "§"))).messages) == 8
    assert await store.delete(SessionKey("me", "§"))
    await store.scrub([])
    assert not any("§§§".encode() in path.read_bytes() for path in folder.glob("sessions*"))
    await add(store, "c", 1, 100_000)
    assert [summary.id for summary in await store.summaries("me", None, 10)] == ["c", "b"]
    await store.close()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
