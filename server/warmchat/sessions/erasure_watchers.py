"""Lets work outside a session, such as a Responses follow-up, hear that text which it holds has been removed."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from warmchat.store.interface import Erasure

Watcher = Callable[[Erasure], asyncio.Future[None] | None]  # the future is done once it has let go of the text


class TextRemoved(Exception):
    def __init__(self, erasure: Erasure) -> None:
        super().__init__("text that the request depends on has been removed")
        self.erasure = erasure


class ErasureWatchers:
    def __init__(self) -> None:
        self._by_owner: dict[str, set[Watcher]] = {}

    @contextmanager
    def watching(self, owner: str, watcher: Watcher) -> Iterator[None]:
        watchers = self._by_owner.setdefault(owner, set())
        watchers.add(watcher)
        try:
            yield
        finally:
            watchers.remove(watcher)
            if not watchers:
                del self._by_owner[owner]

    @asynccontextmanager
    async def stopping(self, owner: str, is_affected: Callable[[Erasure], bool]) -> AsyncIterator[None]:
        """An erasure that affects the block cancels it, and waits for it to end. It then raises `TextRemoved`."""
        loop = asyncio.get_running_loop()
        scope, ended, causes = asyncio.timeout(None), loop.create_future(), list[Erasure]()

        def stop(erasure: Erasure) -> asyncio.Future[None] | None:
            if not is_affected(erasure):
                return None
            if not causes:
                scope.reschedule(loop.time())
            causes.append(erasure)
            return ended

        try:
            async with scope:
                with self.watching(owner, stop):
                    yield
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            ended.set_result(None)
        if causes:
            raise TextRemoved(causes[0])

    async def notify(self, erasure: Erasure) -> None:
        watchers = list(self._by_owner.get(erasure.key.owner, ()))
        if letting_go := [future for watcher in watchers if (future := watcher(erasure))]:
            await asyncio.wait(letting_go)
