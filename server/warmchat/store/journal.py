"""Group commit: appends that queue up during one commit go to the store together in the next."""

import asyncio
from dataclasses import replace

from warmchat.store.documents import encode
from warmchat.store.interface import Append, Store
from warmchat.workers import is_large


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Append, asyncio.Future[bool]]] = []
        self._committer: asyncio.Task[None] | None = None

    async def write(self, append: Append) -> bool:
        """Return whether the append applied. Cancelling this call may not withdraw the append."""
        if append.messages and is_large(append.messages):  # so that the other appends do not wait for that
            append = replace(append, encoded=await asyncio.to_thread(encode, append))
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append((append, outcome))
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit())
        return bool(await outcome)

    async def drain(self) -> None:
        if self._committer:
            await asyncio.wait([self._committer])

    async def _commit(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                applied = await self._store.append([append for append, _ in batch])
            except Exception as error:
                for _, outcome in batch:
                    if not outcome.done():
                        outcome.set_exception(error)
            else:
                for (_, outcome), result in zip(batch, applied, strict=True):
                    if not outcome.done():
                        outcome.set_result(result)
