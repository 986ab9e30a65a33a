"""Passes reply updates from the engine's thread to the event loop, and limits how far the engine runs ahead."""

import asyncio
import math
import time
from collections.abc import Callable

from warmchat.serving.updates import ReplyUpdate

MAX_UNACKNOWLEDGED_TOKENS = 64  # how far the engine may run ahead of a reply's consumer
LOGITS_ROW_TOKENS = 3  # a row of logits counts as at least this many tokens towards that limit
# Between batches. A delta costs far more CPU than a token, so with many replies each delta carries more tokens.
MIN_PACE_SECONDS, MAX_PACE_SECONDS, PACE_SECONDS_PER_REPLY = 0.03, 0.125, 0.0005

Receiver = Callable[[ReplyUpdate], None]


class UpdateBatcher:
    """Sends all replies' updates to the event loop in batches, so that they share one wake-up and one store commit.

    On a CPU every wake-up takes time from the kernels, so the updates of several fast steps go in one batch. Call the
    methods on the engine's thread.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._pending: dict[Receiver, ReplyUpdate] = {}
        self._urgent: set[Receiver] = set()
        self._sent_at = 0.0

    def pending(self, receiver: Receiver) -> ReplyUpdate:
        """The update that `receiver` will get next, for the caller to add to."""
        if (update := self._pending.get(receiver)) is None:
            update = self._pending[receiver] = ReplyUpdate()
        return update

    def hurry(self, receiver: Receiver) -> None:
        """Send its pending update at the end of this step."""
        self._urgent.add(receiver)

    def after_step(self, idle: bool) -> bool:
        """Send the updates that are due, and return whether any are left."""
        now = time.monotonic()
        pace = min(MAX_PACE_SECONDS, max(MIN_PACE_SECONDS, PACE_SECONDS_PER_REPLY * len(self._pending)))
        is_due = idle or now >= self._sent_at + pace
        batch = [(each, self._pending.pop(each)) for each in list(self._pending if is_due else self._urgent)]
        self._urgent.clear()
        if batch and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(_dispatch, batch)
            if not self._pending:
                self._sent_at = now
        return bool(self._pending)


def _dispatch(batch: list[tuple[Receiver, ReplyUpdate]]) -> None:
    for receiver, update in batch:
        receiver(update)


class Backpressure:
    """Pauses a reply while its consumer is too far behind. Each total has one writer, so there is no lock."""

    def __init__(self, wake_engine: Callable[[], None], max_logits_rows: int) -> None:
        self._row_tokens = max(LOGITS_ROW_TOKENS, math.ceil(MAX_UNACKNOWLEDGED_TOKENS / max_logits_rows))
        self._wake_engine = wake_engine
        self._produced = 0  # written on the engine's thread
        self._consumed = 0  # written on the event loop
        self._acknowledged = 0  # written on the event loop

    def has_room(self) -> bool:
        return self._produced - self._acknowledged < MAX_UNACKNOWLEDGED_TOKENS

    def produce(self, tokens: int, logits_rows: int) -> None:
        self._produced += tokens + self._row_tokens * logits_rows

    def consume(self, update: ReplyUpdate) -> None:
        self._consumed += len(update.tokens) + self._row_tokens * len(update.logits)

    def acknowledge(self) -> None:
        """The consumer has finished with all that it took. Wake the engine if the reply may have been paused."""
        # Write first and test afterwards, or the engine could pause between the two and never be woken.
        before, self._acknowledged = self._acknowledged, self._consumed
        if self._produced - before >= MAX_UNACKNOWLEDGED_TOKENS:
            self._wake_engine()
