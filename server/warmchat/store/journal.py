"""Group commit: appends that queue up during one commit go to the store together in the next.

A large append would hold up the others, so it is written by itself, in parts of a bounded size.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace

from warmchat.store.documents import dump_event, parts_of
from warmchat.store.interface import Append, Encoded, Store, StoreUnavailable
from warmchat.workers import is_large


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[tuple[Append, asyncio.Future[bool]]] = []
        self._committer: asyncio.Task[None] | None = None
        self._large_write = asyncio.Lock()  # held for one part, so that no more than one comes between two commits

    async def write(self, append: Append) -> bool:
        """Return whether the append applied. Cancelling this call may not withdraw the append."""
        if append.messages and is_large(append.messages):
            return await self._write_large(append)
        outcome = asyncio.get_running_loop().create_future()
        self._waiting.append((append, outcome))
        if self._committer is None or self._committer.done():
            self._committer = asyncio.create_task(self._commit())
        return bool(await outcome)

    async def drain(self) -> None:
        if self._committer:
            await asyncio.wait([self._committer])

    async def _write_large(self, append: Append) -> bool:
        parts = parts_of(append.messages, append.added)
        try:
            while True:
                part = await asyncio.to_thread(parts.__next__)
                if append.staged + len(part) == len(append.messages):
                    break
                async with self._large_write:
                    if not await self._store.stage(append, part):
                        return False
                append = replace(append, staged=append.staged + len(part))
            events = await asyncio.to_thread(lambda: list(map(dump_event, append.events)))
            async with self._large_write:
                return (await self._store.append([replace(append, encoded=Encoded(events, part))]))[0]
        except StoreUnavailable:
            if append.staged:
                with suppress(StoreUnavailable):  # the session's next append discards them otherwise
                    await self._store.unstage(append)
            raise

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
