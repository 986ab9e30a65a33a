import pytest

from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore


@pytest.fixture
async def open_store(each_store, tmp_path):
    opened = []

    async def reopen():
        if opened:
            await opened.pop().close()
        url = each_store.get("redis_url")
        opened.append(await (RedisStore.open(url) if url else SqliteStore.open(tmp_path)))
        return opened[0]

    yield reopen
    await opened[0].close()


@pytest.fixture
async def store(open_store):
    return await open_store()
