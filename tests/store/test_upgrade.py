"""Sessions that releases b7189d0 and 153944e stored. `format_1/` and `format_2/` have their dumps and exports."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.servers import PATIENCE
from tests.support.wire import Wire
from warmchat.client import Sessions
from warmchat.store.interface import StoreUnavailable
from warmchat.store.redis import index as redis_index
from warmchat.store.redis.store import RedisStore

FORMAT_1, FORMAT_2 = (Path(__file__).parent / name for name in ("format_1", "format_2"))
KEYS = {"api_key": ["ann=a", "bob=b"]}

# Opens the store, and is killed at its Nth statement.
DIE_AT = """
import os, signal, sqlite3, sys, itertools, pathlib
from warmchat.store.sqlite import schema
from warmchat.store.sqlite.database import Database

schema.INDEXED_BYTES, count, connect = 500, itertools.count(1), sqlite3.connect

def connect_to_die(*arguments, **options):
    db = connect(*arguments, **options)
    db.set_trace_callback(lambda _: next(count) == int(sys.argv[2]) and os.kill(os.getpid(), signal.SIGKILL))
    return db

sqlite3.connect = connect_to_die
Database(pathlib.Path(sys.argv[1]))
"""


def fill_sqlite(folder, data=FORMAT_1):
    folder.mkdir()
    with closing(sqlite3.connect(folder / "sessions.sqlite")) as db:
        db.executescript(f"PRAGMA journal_mode = WAL; {(data / 'sqlite.sql').read_text('utf-8')}")


def fill_redis(redis_server, data=FORMAT_1):
    for line in (data / "redis.jsonl").read_text("utf-8").splitlines():
        redis_server.client.execute_command(*json.loads(line))


async def assert_whole_and_searchable(server, store, data=FORMAT_1):
    ann, bob = (Sessions(server.url, token=token) for token in "ab")
    assert await ann.get("birds") == json.loads((data / f"{store}_export.json").read_bytes())
    async with asyncio.timeout(PATIENCE):  # Redis's index is completed in the background
        while not (await bob.list(q="penguin"))["sessions"] or not (await ann.list(q="heron"))["sessions"]:
            await asyncio.sleep(0.01)
    for words, found in (("wading", ["birds"]), ("flamingo 本語", ["birds"]), ("penguin", [])):
        assert [each["id"] for each in (await ann.list(q=words))["sessions"]] == found


@pytest.mark.parametrize("data", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
async def test_old_sessions_open_go_on_and_are_searched(start_server, each_store, request, tmp_path, data):
    fill_redis(request.getfixturevalue("redis_server"), data) if each_store else fill_sqlite(tmp_path / "data", data)
    server = await start_server(**KEYS, **each_store)
    await assert_whole_and_searchable(server, "redis" if each_store else "sqlite", data)
    await (await Wire.open(server, "birds", token="a")).turn("say more")
    assert "Be brief." in server.runner.prompts[-1] and '"weather"' in server.runner.prompts[-1]

    wire = await Wire.open(server, "running", token="a")
    reply = wire.ready["messages"][-1]
    reply = reply if reply["reason"] else await wire.done(reply["turn"])
    again = await (await Wire.open(server, "again", token="a")).turn("go on", max_tokens=200)
    assert (reply["reason"], reply["content"]) == ("length", again["content"])


async def test_a_kill_at_any_point_of_sqlites_upgrade_loses_nothing(start_server, tmp_path):
    killed = 0
    for statement in range(7, 1000, 7):
        fill_sqlite(folder := tmp_path / str(statement))
        command = [sys.executable, "-c", DIE_AT, folder / "sessions.sqlite", str(statement)]
        code = (await asyncio.to_thread(subprocess.run, command)).returncode
        server = await start_server(data_dir=folder, **KEYS)
        await assert_whole_and_searchable(server, "sqlite")
        await server.stop()
        if code == 0:
            break
        killed += code == -9
    assert killed >= 6


async def test_rediss_index_goes_on_where_it_was_cut_off(start_server, redis_server, monkeypatch):
    fill_redis(redis_server)
    store, index, indexed = await RedisStore.open(redis_server.url), redis_index._index, []

    async def index_one(link, key):
        if indexed:
            raise StoreUnavailable("cut off")
        indexed.append(await index(link, key))

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(redis_index, "SESSIONS_AT_ONCE", 1)
        patch.setattr(redis_index, "_index", index_one)
        await store.complete_index()
    await store.close()
    assert redis_server.client.get("warmchat:format") == "3"
    await assert_whole_and_searchable(await start_server(redis_url=redis_server.url, **KEYS), "redis")


async def test_redis_is_indexed_only_once(redis_server, monkeypatch):
    fill_redis(redis_server, FORMAT_2)
    index, indexed = redis_index._index, []
    monkeypatch.setattr(redis_index, "_index", lambda link, key: indexed.append(key) or index(link, key))
    for _ in range(2):
        store = await RedisStore.open(redis_server.url)
        await store.complete_index()
        await store.close()
    assert len(indexed) == len(set(indexed)) == 3
    assert not redis_server.client.hexists("warmchat:{ann/birds}:session", "bloom")
