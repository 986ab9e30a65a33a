"""A full store, and damaged rows."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.servers import REPOSITORY
from tests.support.wire import Wire
from warmchat.store.interface import SessionKey
from warmchat.store.migration import migrate
from warmchat.store.sqlite.database import Database
from warmchat.store.sqlite.schema import EVENTS
from warmchat.store.sqlite.store import FILE


def test_sqlite_reads_and_deletes_on_a_full_disk(tmp_path):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"], check=False).returncode:
        pytest.skip("a file system of its own needs Linux's user namespaces")
    script = 'mount -t tmpfs -o size=100m none "$1" && "$0" -m tests.store.full_disk "$1"'
    subprocess.run([*unshare, "sh", "-c", script, sys.executable, tmp_path], check=True, cwd=REPOSITORY)


async def test_redis_reads_and_deletes_when_it_is_out_of_memory(start_server, redis_server):
    earlier = await start_server(redis_url=redis_server.url)
    await (await Wire.open(earlier)).turn("say kept")
    server = await start_server(redis_url=redis_server.url)
    redis_server.client.config_set("maxmemory", 1)
    wire = await Wire.open(server)
    assert wire.ready["messages"][-1]["content"] == "kept"
    assert (await wire.refused("say more"))["code"] == "store_unavailable"
    assert len((await server.http.get("/v1/sessions")).json()["sessions"]) == 1
    assert len((await server.http.get("/v1/sessions/s")).json()["messages"]) == 2
    assert (await server.http.delete("/v1/sessions/s")).status_code == 204
    assert (await server.http.get("/v1/sessions")).json()["sessions"] == []


async def test_a_deletion_that_a_kill_cut_short_is_finished_at_the_next_start(start_server, tmp_path):
    server = await start_server()
    await (await Wire.open(server)).turn("say classified")
    await server.stop()
    with closing(Database(tmp_path / "data" / FILE)) as database:
        assert database.delete(SessionKey("default", "s"), None)
    assert b"classified" in (tmp_path / "data" / FILE).read_bytes()
    assert (await (await start_server()).http.get("/v1/sessions")).json()["sessions"] == []
    assert not any(b"classified" in path.read_bytes() for path in (tmp_path / "data").iterdir())


@pytest.fixture
async def damaged(start_server, each_store, tmp_path, request):
    """Stores two sessions, overwrites a part of `s`, and starts a new server."""

    async def start(part, data):
        server = await start_server(**each_store)
        for name in ("other", "s"):
            await (await Wire.open(server, name)).turn("say secret")
        first = (await server.stored("s")).messages[0]["id"]
        await server.stop()
        if each_store:
            client, name = request.getfixturevalue("redis_server").client, "warmchat:{default/s}"
            client.hset(*((f"{name}:messages", first) if part == "body" else (f"{name}:session", part)), data)
        else:
            with closing(sqlite3.connect(tmp_path / "data" / FILE)) as db, db:
                table, row = ("messages", first) if part == "body" else ("sessions", "s")
                db.execute(f"UPDATE {table} SET {part} = CAST(? AS TEXT) WHERE id = ?", (data, row))
        return await start_server(**each_store), first

    return start


async def test_a_bad_byte_in_a_title_is_replaced(damaged, caplog):
    server, _ = await damaged("title", b"secret \xff")
    listed = (await server.http.get("/v1/sessions")).json()["sessions"]
    assert [each["title"] for each in listed] == ["secret \ufffd", "say secret"]
    assert (await (await Wire.open(server)).turn("say on"))["content"] == "on"
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("part", "data"),
    [("body", b'{"content": "secret'), ("body", b'["secret"]'), ("body", b'"secret \xff"'), ("meta", b"{secret")],
)
async def test_a_damaged_row_affects_its_session_alone_and_the_rest_is_exported(damaged, caplog, part, data):
    server, first = await damaged(part, data)
    place = f"message '{first}'" if part == "body" else "its metadata"
    wire = await Wire.connect(server)
    await wire.send("hello")
    error = await wire.receive()
    assert (error["code"], place in error["message"], (await wire.closed()).code) == ("session_damaged", True, 4400)
    exported = (await server.http.get("/v1/sessions/s")).json()
    assert (exported["damaged"], exported["messages"][-1]["content"]) == ([place], "secret")
    assert len((await server.http.get("/v1/sessions")).json()["sessions"]) == 2
    assert (await (await Wire.open(server, "other")).turn("say on"))["content"] == "on"
    assert (await server.http.delete("/v1/sessions/s")).status_code == 204
    assert "secret" not in caplog.text


@pytest.mark.parametrize("each_store", ["sqlite"], indirect=True)
async def test_a_migration_leaves_out_a_damaged_session_and_says_so(damaged, tmp_path, redis_server):
    server, _ = await damaged("body", b"{")
    await server.stop()
    tally = await migrate(tmp_path / "data", redis_server.url, "warmchat")
    assert (tally.copied, tally.damaged) == (1, [SessionKey("default", "s")])


async def test_a_file_whose_events_have_no_rowids_is_rebuilt_whole(start_server, tmp_path):
    server = await start_server()
    await (await Wire.open(server)).turn("say kept")
    before = await server.stored("s")
    await server.stop()
    with closing(sqlite3.connect(tmp_path / "data" / FILE)) as db:
        db.executescript(f"ALTER TABLE events RENAME TO e; {EVENTS} WITHOUT ROWID; INSERT INTO events SELECT * FROM e")
        db.execute("DROP TABLE e")
    assert await (await start_server()).stored("s") == before
    with closing(sqlite3.connect(tmp_path / "data" / FILE)) as db:
        assert len(db.execute("SELECT rowid FROM events").fetchall()) == len(before.events)
