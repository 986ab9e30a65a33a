"""Runs a store's scrub in the background. Deletions that come during one scrub share the next."""

import asyncio
from collections.abc import Awaitable, Callable

from warmchat.store.interface import StoreUnavailable

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.02, 1.0


class Scrubber:
    """A scrub that raises `StoreUnavailable` is tried again until it works, even if nobody waits for it."""

    def __init__(self, scrub: Callable[[], Awaitable[None]]) -> None:
        self._scrub = scrub
        self._next: asyncio.Future[None] | None = None  # done when the scrub that has not begun yet has ended
        self._task: asyncio.Task[None] | None = None

    def request(self) -> asyncio.Future[None]:
        self._next = self._next or asyncio.get_running_loop().create_future()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())
        return self._next

    async def wait(self, seconds: float) -> bool:
        """Request a scrub, and return whether it has ended in time."""
        done, _ = await asyncio.wait([self.request()], timeout=seconds)
        return bool(done)

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        while done := self._next:
            self._next, delay = None, FIRST_RETRY_SECONDS
            while not done.done():
                try:
                    await self._scrub()
                    done.set_result(None)
                except StoreUnavailable:
                    await asyncio.sleep(delay)
                    delay = min(2 * delay, LONGEST_RETRY_SECONDS)
