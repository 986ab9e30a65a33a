"""What the stores' own files keep: nothing that was deleted, and everything that was committed."""

import asyncio
import os
import random
import re
import sqlite3
from contextlib import closing

import pytest

from tests.support.appends import KEY, create, extend
from tests.support.servers import until
from warmchat.store.interface import Erasure, SessionKey, StoreUnavailable
from warmchat.store.sqlite import checkpointer
from warmchat.store.sqlite import store as sqlite_store
from warmchat.store.sqlite.store import FILE

on_sqlite = pytest.mark.parametrize("each_store", ["sqlite"], indirect=True)
on_redis = pytest.mark.parametrize("each_store", ["redis"], indirect=True)


def in_files(folder, pattern):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "reserve"]
    return {found.decode() for path in files for found in re.findall(pattern, path.read_bytes())}


async def interleaved_sessions(store, count=120, turns=24):
    """Each message is written short and then again whole, as a reply is. That makes SQLite move its neighbours."""
    draw, keys = random.Random(0), [SessionKey("ann", str(number)) for number in range(count)]
    await store.append([create(key) for key in keys])
    for turn in range(turns):
        for seq, length in enumerate((1, 60), 1 + 2 * turn):
            texts = [f"<{key.id}> " * draw.randint(1, length) for key in keys]
            batch = [
                extend(seq, key=key, messages=[{"id": str(turn), "content": text}])
                for key, text in zip(keys, texts, strict=True)
            ]
            assert all(await store.append(batch))
    draw.shuffle(keys)
    return keys[: count // 2], keys[count // 2 :]


@on_sqlite
@pytest.mark.parametrize("scrubbed_by", ["the same server", "the next server"])
async def test_no_page_keeps_a_moved_copy_of_a_deleted_message(open_store, tmp_path, scrubbed_by):
    store = await open_store()
    deleted, kept = await interleaved_sessions(store)
    before = [await store.load(key) for key in kept]
    for key in deleted:
        assert await store.delete(key)
    if scrubbed_by == "the next server":
        await store._scrubber.close()
        await store._checkpointer.empty_log()
        assert in_files(tmp_path, rb"<(\d+)>") > {key.id for key in kept}, "SQLite alone leaves some"
        store = await open_store()
    await store.scrub([])
    assert in_files(tmp_path, rb"<(\d+)>") == {key.id for key in kept}

    # The writer has had pages with those bytes in its cache, and now writes each again.
    for key, stored in zip(kept, before, strict=True):
        assert await store.load(key) == stored
        await store.append([extend(stored.events[-1].seq, key=key, messages=stored.messages)])
    assert in_files(tmp_path, rb"<(\d+)>") == {key.id for key in kept}
    with closing(sqlite3.connect(tmp_path / FILE)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@on_sqlite
async def test_a_scrub_waits_for_a_reader_while_appends_go_on(store, tmp_path, monkeypatch):
    other = SessionKey("bob", "chat")
    await store.append([create(messages=[{"id": "m", "content": "secret"}]), create(other)])
    with closing(sqlite3.connect(tmp_path / FILE)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM messages").fetchall()
        await store.delete(KEY)
        scrubbing = asyncio.create_task(store.scrub([Erasure(KEY)]))
        await asyncio.sleep(0)
        monkeypatch.setattr(sqlite_store, "SCRUB_SECONDS", 0.2)
        with pytest.raises(StoreUnavailable, match="being read"):
            await store.scrub([Erasure(KEY)])
        assert await store.append([extend(1, key=other)]) == [True]
        assert not scrubbing.done() and in_files(tmp_path, b"secret")
    await scrubbing
    assert not in_files(tmp_path, b"secret")


@on_sqlite
async def test_the_last_commit_is_synced_though_no_other_follows(store, tmp_path, monkeypatch):
    await store.scrub([])
    log, synced, fsync = tmp_path / f"{FILE}-wal", [], os.fsync

    def note_sync(descriptor):
        if os.path.sameopenfile(descriptor, opened.fileno()):
            synced.append(log.read_bytes())
        fsync(descriptor)

    with log.open("rb") as opened:
        monkeypatch.setattr(checkpointer.os, "fsync", note_sync)
        await store.append([create(title="the first")])
        await until(lambda: synced and b"the first" in synced[-1])
        await store.rename(KEY, "the second")
        await until(lambda: b"the second" in synced[-1])
        monkeypatch.undo()


@on_redis
async def test_redis_writes_its_files_again(store, redis_server):
    redis_server.client.config_set("rdbcompression", "no")
    kept = create(SessionKey("ann", "kept"), messages=[{"id": "m", "content": "public"}])
    await store.append([create(messages=[{"id": "m", "content": "secret"}]), kept])
    redis_server.client.save()
    await store.delete(KEY)
    assert in_files(redis_server.folder, b"secret|public") == {"secret", "public"}
    await store.scrub([Erasure(KEY)])
    assert in_files(redis_server.folder, b"secret|public") == {"public"}


@on_redis
async def test_a_redis_that_forbids_rewriting_its_files_still_deletes_and_says_so(store, redis_server, caplog):
    await store.append([create()])
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-@admin")
    await store.delete(KEY)
    await store.scrub([Erasure(KEY)])
    assert "until BGREWRITEAOF works" in caplog.text and await store.load(KEY) is None
