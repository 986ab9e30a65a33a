"""Passes reply updates from the engine's thread to the event loop, and limits how far the engine runs ahead."""

import asyncio
import time
from collections.abc import Callable

from warmchat.serving.updates import ReplyUpdate

MAX_UNACKNOWLEDGED_TOKENS = 64  # how far the engine may run ahead of a reply's consumer
LOGITS_ROW_TOKENS = 3  # a row of logits counts as this many tokens towards that limit
PACE_SECONDS = 0.03  # between batches, unless a reply begins or ends

Receiver = Callable[[ReplyUpdate], None]


class UpdateBatcher:
    """Sends all replies' updates to the event loop in batches, so that they share one wake-up and one store commit.

    On a CPU every wake-up takes time from the kernels, so the updates of several fast steps go in one batch. Call the
    methods on the engine's thread.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._batch: list[tuple[Receiver, ReplyUpdate]] = []
        self._due_at = 0.0

    def post(self, receiver: Receiver, update: ReplyUpdate, *, urgent: bool) -> None:
        """An `urgent` update makes the batch leave at the end of this step."""
        self._batch.append((receiver, update))
        if urgent:
            self._due_at = 0.0

    def after_step(self, idle: bool) -> None:
        now = time.monotonic()
        if self._batch and (idle or now >= self._due_at) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_dispatch, self._batch)
            self._batch = []
            self._due_at = now + PACE_SECONDS


def _dispatch(batch: list[tuple[Receiver, ReplyUpdate]]) -> None:
    for receiver, update in batch:
        receiver(update)


class Backpressure:
    """Pauses a reply while its consumer is too far behind. Each total has one writer, so there is no lock."""

    def __init__(self, wake_engine: Callable[[], None]) -> None:
        self._wake_engine = wake_engine
        self._produced = 0  # written on the engine's thread
        self._consumed = 0  # written on the event loop
        self._acknowledged = 0  # written on the event loop

    def has_room(self) -> bool:
        return self._produced - self._acknowledged < MAX_UNACKNOWLEDGED_TOKENS

    def produce(self, update: ReplyUpdate) -> None:
        self._produced += _size(update)

    def consume(self, update: ReplyUpdate) -> None:
        self._consumed += _size(update)

    def acknowledge(self) -> None:
        """The consumer has finished with all that it took. Wake the engine if the reply may have been paused."""
        # Write first and test afterwards, or the engine could pause between the two and never be woken.
        before, self._acknowledged = self._acknowledged, self._consumed
        if self._produced - before >= MAX_UNACKNOWLEDGED_TOKENS:
            self._wake_engine()


def _size(update: ReplyUpdate) -> int:
    return len(update.tokens) + LOGITS_ROW_TOKENS * len(update.logits)
