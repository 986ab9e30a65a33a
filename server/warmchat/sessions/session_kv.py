"""Names a session in the KV cache, and deletes its KV."""

import asyncio
import hashlib
from collections.abc import Coroutine
from pathlib import Path

from warmchat.cache.disk.files import remove_session
from warmchat.serving.pool.registry import Models
from warmchat.store.interface import SessionKey


def cache_name(key: SessionKey) -> str:
    return hashlib.sha256(f"{key.id} {key.owner}".encode()).hexdigest()[:32]


def forget_kv(key: SessionKey, models: Models, cache_dir: Path) -> Coroutine[None, None, None]:
    """Drop the session's KV from the loaded models, and delete its KV files for every model.

    The engines do so before they run any later request. The coroutine ends once all of it has been done.
    """
    name = cache_name(key)
    dropped = [asyncio.wrap_future(generator.engine.forget(name)) for generator in models.generators]

    async def finish() -> None:
        await asyncio.gather(*dropped)
        await models.budget.wait_for_unloading()
        await asyncio.to_thread(remove_session, cache_dir, name)

    return finish()
