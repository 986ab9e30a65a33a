"""Opens the store that the settings choose."""

from warmchat.settings import Settings
from warmchat.store.interface import Store
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore


async def open_store(settings: Settings) -> Store:
    if settings.redis_url:
        return await RedisStore.open(settings.redis_url, settings.redis_prefix, settings.lease)
    return await SqliteStore.open(settings.data_dir)
