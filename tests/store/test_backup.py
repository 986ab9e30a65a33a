"""`warmchat backup` and `warmchat restore`."""

import asyncio
import gzip
import json
import sqlite3
import stat
from contextlib import closing

import pytest
from typer.testing import CliRunner

from tests.store.test_upgrade import FORMAT_1, fill_redis, fill_sqlite
from tests.support.shop import Clerk, Shop, calling, shop_settings, token
from tests.support.wire import Wire
from warmchat.cli import app
from warmchat.store.interface import DayUsage

KEYS = {"api_key": ["ann=a", "bob/é=b"]}
MONDAY = DayUsage("2020-03-02", 10, 4, 3)


async def run(command, file, **store):
    flags = [str(part) for name, value in store.items() for part in (f"--{name.replace('_', '-')}", value)]
    return await asyncio.to_thread(CliRunner().invoke, app, [command, str(file), *flags], catch_exceptions=False)


async def get(server, token, route):
    return (await server.http.get(route, headers={"Authorization": f"Bearer {token}"})).json()


@pytest.fixture
async def backup(tmp_path):
    """Of the sessions of format 1."""
    fill_sqlite(tmp_path / "old")
    file = tmp_path / "backup.gz"
    assert (await run("backup", file, data_dir=tmp_path / "old")).exit_code == 0
    return file


@pytest.mark.parametrize("is_from_redis", [False, True])
async def test_a_running_servers_backup_restores_into_the_other_store(
    start_server, redis_server, tmp_path, is_from_redis
):
    stores = [{"data_dir": tmp_path / "data"}, {"redis_url": redis_server.url}]
    (source, target), file = stores[::-1] if is_from_redis else stores, tmp_path / "backup.gz"
    server = await start_server(**KEYS, **source)
    ann, bob = [await Wire.open(server, token=token) for token in "ab"]
    await ann.turn("say Flamingos 🦩", turn="t")
    await server.http.patch("/v1/sessions/s", json={"metadata": {"a": 1}}, headers={"Authorization": "Bearer a"})
    await server.backend.services.store.add_usage("gone", MONDAY)
    before = [await get(server, "a", route) for route in ("/v1/sessions/s", "/v1/sessions?q=flamingo")]
    server.runner.delay = 0.05
    turn = await bob.start("Go on", max_tokens=3000)
    await bob.expect("delta")
    assert (await run("backup", file, **source)).output.startswith("2 sessions written")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    await server.stop()

    assert (await run("restore", file, **target)).output.startswith("2 sessions restored, and 0 ")
    assert (await run("restore", file, **target)).output.startswith("0 sessions restored, and 2 ")
    server = await start_server(**KEYS, **target)
    assert [await get(server, "a", route) for route in ("/v1/sessions/s", "/v1/sessions?q=flamingo")] == before
    assert await server.backend.services.store.usage("gone") == [MONDAY]
    ann = await Wire.open(server, token="a", cursor=ann.events[-1]["cursor"])
    assert not ann.ready["resumed"] and (await ann.refused("say Flamingos 🦩", turn="t"))["code"] == "duplicate_turn"
    again = await Wire.open(server, token="b")
    reply = again.ready["messages"][-1]
    assert reply["reason"] == "cancelled" and reply["content"].startswith(bob.text(turn))
    assert (await again.turn("say more"))["content"] == "more"

    if is_from_redis:
        assert "another server is using" in (await run("restore", file, **target)).output
        await server.stop()
    result = await run("restore", file, **target)
    assert result.exit_code == 1 and "1 were left out" in result.output and "bob/é/s" in result.output


async def test_a_chat_that_waited_for_a_confirmation_restores_into_a_running_redis(
    start_server, redis_server, tmp_path
):
    file = tmp_path / "backup.gz"
    async with Shop().running() as shop:
        settings = shop_settings(tmp_path, shop)
        wire = await Wire.open(await start_server(Clerk(), **settings), token=token())
        await wire.start(calling(("refund", "7")), max_tokens=400)
        await wire.expect("tool")
        assert (await run("backup", file, data_dir=tmp_path / "data")).exit_code == 0
        running = await start_server(Clerk(), redis_url=redis_server.url, **settings)
        assert (await run("restore", file, redis_url=redis_server.url)).exit_code == 0
        wire = await Wire.open(running, token=token())
        assert [each["role"] for each in wire.ready["messages"]] == ["user", "assistant"]
        assert (await wire.turn("say Fine"))["content"] == "Fine" and not shop.calls


async def test_a_store_of_an_earlier_format_is_backed_up_and_not_upgraded(backup, redis_server, tmp_path):
    fill_redis(redis_server)
    await run("backup", other := tmp_path / "other.gz", redis_url=redis_server.url)
    for store, file in ("sqlite", backup), ("redis", other):
        header, *lines = map(json.loads, gzip.decompress(file.read_bytes()).splitlines())
        (birds,) = [
            line["session"]
            for line in lines[:-1]
            if line["session"]["id"] == "birds" and line["session"]["owner"] == "ann"
        ]
        assert header == {"format": "warmchat.backup", "version": 1}
        assert birds["messages"] == json.loads((FORMAT_1 / f"{store}_export.json").read_bytes())["messages"]
    with closing(sqlite3.connect(tmp_path / "old" / "sessions.sqlite")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (1,)
    assert int(redis_server.client.get("warmchat:format")) == 1


async def test_a_damaged_cut_or_newer_file_is_refused_before_anything_changes(backup, tmp_path):
    whole = backup.read_bytes()
    text = gzip.decompress(whole)
    lines = text.splitlines(keepends=True)
    faults = [
        ("cut short", whole[:-1]),
        ("damaged", whole[: len(whole) // 2]),
        ("damaged", whole[:-8] + bytes([whole[-8] ^ 1]) + whole[-7:]),
        ("damaged", whole + whole),
        ("damaged", gzip.compress(b"".join(lines[:-1]))),
        ("damaged", gzip.compress(b"".join([lines[0], *lines[2:]]))),
        ("damaged", gzip.compress(text.replace(b'"parent":"root"', b'"parent":"lost"'))),
        ("upgrade warmchat", gzip.compress(text.replace(b'"version":1', b'"version":2', 1))),
        ("not a file that warmchat backup wrote", b""),
        ("not a file that warmchat backup wrote", b"{}"),
    ]
    for cause, content in faults:
        backup.write_bytes(content)
        result = await run("restore", backup, data_dir=tmp_path / "new")
        assert result.exit_code == 1 and cause in result.output
    assert "No such file" in (await run("restore", tmp_path / "none", data_dir=tmp_path / "new")).output
    assert not (tmp_path / "new").exists()


async def test_a_failed_backup_leaves_the_earlier_one_and_other_files_alone(backup, redis_server, tmp_path):
    old, earlier = tmp_path / "old", backup.read_bytes()
    assert "is not a backup" in (await run("backup", old / "sessions.sqlite", data_dir=old)).output
    assert "no sessions.sqlite" in (await run("backup", backup, data_dir=tmp_path / "none")).output
    assert "--redis-prefix" in (await run("backup", backup, redis_url=redis_server.url)).output
    redis_server.client.mset({"warmchat:format": 3, "warmchat:by-age": "of the wrong type"})
    assert "no backup was written" in (await run("backup", backup, redis_url=redis_server.url)).output
    assert backup.read_bytes() == earlier and list(tmp_path.glob("backup.gz*")) == [backup]


async def test_a_damaged_session_is_named_and_the_others_are_backed_up(backup, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old" / "sessions.sqlite")) as db, db:
        db.execute("UPDATE sessions SET meta = '{' WHERE owner = 'ann' AND id = 'birds'")
    result = await run("backup", backup, data_dir=tmp_path / "old")
    assert result.exit_code == 1 and "ann/birds" in result.output
    assert b"enguin" in gzip.decompress(backup.read_bytes())
