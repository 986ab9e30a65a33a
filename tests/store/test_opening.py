import sqlite3
from contextlib import closing

import pytest

from tests.support.redis_server import free_port
from warmchat.errors import StartupError
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore


async def test_two_servers_on_one_folder_are_refused(tmp_path):
    first = await SqliteStore.open(tmp_path)
    with pytest.raises(StartupError, match="another server is using"):
        await SqliteStore.open(tmp_path)
    await first.close()
    await (await SqliteStore.open(tmp_path)).close()


async def test_the_data_is_private_to_its_user(tmp_path):
    store = await SqliteStore.open(tmp_path / "data")
    assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / "data", *tmp_path.glob("data/sessions*")])
    await store.close()


async def test_a_newer_sqlite_format_is_refused_untouched(tmp_path):
    path = tmp_path / "sessions.sqlite"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 4")
    before = path.read_bytes()
    with pytest.raises(StartupError, match=r"data format 4.*upgrade warmchat"):
        await SqliteStore.open(tmp_path)
    assert path.read_bytes() == before


async def test_a_file_that_is_not_a_database_is_refused_untouched(tmp_path):
    (tmp_path / "sessions.sqlite").write_text("notes" * 100)
    with pytest.raises(StartupError, match="not a database"):
        await SqliteStore.open(tmp_path)
    assert (tmp_path / "sessions.sqlite").read_text() == "notes" * 100


async def test_a_newer_redis_format_is_refused_untouched(redis_server):
    redis_server.client.set("warmchat:format", 4)
    with pytest.raises(StartupError, match="data format 4"):
        await RedisStore.open(redis_server.url)
    assert (redis_server.client.keys(), redis_server.client.get("warmchat:format")) == (["warmchat:format"], "4")


@pytest.mark.parametrize("url", ["redis://:hunter2@127.0.0.1:{port}/0", "htp://:hunter2@127.0.0.1"])
async def test_an_unusable_redis_is_reported_without_its_password(url):
    with pytest.raises(StartupError, match=r"(?i)redis") as error:
        await RedisStore.open(url.format(port=free_port()))
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu", "allkeys-random"])
async def test_a_redis_that_evicts_is_refused_untouched(redis_server, policy):
    redis_server.client.config_set("maxmemory-policy", policy)
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-config")  # as on a managed Redis
    with pytest.raises(StartupError, match=f"maxmemory-policy {policy}.*noeviction"):
        await RedisStore.open(redis_server.url)
    assert not redis_server.client.keys()


async def test_a_redis_whose_policy_cannot_be_read_is_used(redis_server):
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-config", "-info")
    await (await RedisStore.open(redis_server.url)).close()
    assert redis_server.client.keys() == ["warmchat:format"]
