"""Names a session in the KV cache, and deletes its KV."""

import asyncio
import hashlib
from pathlib import Path

from warmchat.cache.disk.files import remove_session
from warmchat.serving.registry import Models
from warmchat.store.interface import SessionKey

FORGET_SECONDS = 5.0  # the longest wait for the engine


def cache_name(key: SessionKey) -> str:
    return hashlib.sha256(f"{key.id} {key.owner}".encode()).hexdigest()[:32]


async def forget_kv(key: SessionKey, models: Models, cache_dir: Path) -> None:
    """Drop the session's KV from the loaded models, and delete its KV files for every model."""
    name = cache_name(key)
    if dropped := [asyncio.wrap_future(generator.engine.forget(name)) for generator in models.generators]:
        await asyncio.wait(dropped, timeout=FORGET_SECONDS)
    await models.budget.wait_for_unloading()
    await asyncio.to_thread(remove_session, cache_dir, name)
