"""Reads ahead for the next request of a conversation that its client keeps, as a session does for its next turn."""

import asyncio
from collections.abc import Awaitable, Callable

from warmchat.sessions.tasks import BackgroundTasks

AFTER_REPLY_SECONDS = 0.05  # a client that asks again sooner gains nothing


class FollowUps:
    """Each identity has at most one read-ahead waiting."""

    def __init__(self, tasks: BackgroundTasks) -> None:
        self._tasks = tasks
        self._waiting: dict[str, asyncio.Task[None]] = {}

    def schedule(self, owner: str, read_ahead: Callable[[], Awaitable[None]]) -> None:
        async def run() -> None:
            await asyncio.sleep(AFTER_REPLY_SECONDS)
            await read_ahead()

        def finish(task: asyncio.Task[None]) -> None:
            if self._waiting.get(owner) is task:
                del self._waiting[owner]

        self.cancel(owner)
        self._waiting[owner] = self._tasks.spawn(run())
        self._waiting[owner].add_done_callback(finish)

    def cancel(self, owner: str) -> None:
        if task := self._waiting.pop(owner, None):
            task.cancel()
