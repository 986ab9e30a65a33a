"""A reply on its way from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmchat.engine.sequence import Counts
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.generation.tracker import DeltaTracker
from warmchat.generation.vocabulary import Vocabulary
from warmchat.protocol.messages import Alternative, TokenScore
from warmchat.runners.choices import Choice

MOST_LEAD = 64  # tokens that the engine may run ahead of a reply's reader
PACE_SECONDS = 0.03  # between deliveries, unless a reply begins or ends


@dataclass(frozen=True, slots=True)
class End:
    reason: Reason
    error: str | None = None
    counts: Counts = field(default_factory=Counts)


@dataclass(slots=True)
class Update:
    """Replaying `tokens` through a tracker gives exactly `text`, apart from what the end releases."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    status: dict[str, Any] | None = None
    end: End | None = None


class Courier:
    """Carries updates to the event loop in one parcel, so that they share one wake-up and one commit.

    On a CPU every delivery takes time from the kernels, so steps faster than the eye travel together.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._parcel: list[tuple[Reply, Update]] = []
        self._due = 0.0

    def post(self, reply: "Reply", update: Update, *, urgent: bool) -> None:
        self._parcel.append((reply, update))
        if urgent:
            self._due = 0.0

    def after_step(self, idle: bool) -> None:
        now = time.monotonic()
        if self._parcel and (idle or now >= self._due) and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._unpack, self._parcel)
            self._parcel, self._due = [], now + PACE_SECONDS

    @staticmethod
    def _unpack(parcel: list[tuple["Reply", Update]]) -> None:
        for reply, update in parcel:
            reply.receive(update)


class Reply:
    """The engine's listener for one turn. `next`, `cancel` and `receive` belong to the event loop."""

    def __init__(
        self,
        tracker: DeltaTracker,
        vocabulary: Vocabulary,
        criterion: StoppingCriterion,
        courier: Courier,
        wake_engine: Callable[[], None],
    ) -> None:
        self._tracker, self._vocabulary, self._criterion = tracker, vocabulary, criterion
        self._courier, self._wake_engine = courier, wake_engine
        self._spoke = False
        self._unread = Update()
        self._arrived = asyncio.Event()
        # Counts of tokens. Each has one writer.
        self._made = self._taken = self._settled = 0

    async def next(self) -> Update:
        """All that has happened since the last call, which this call takes to be safely dealt with."""
        earlier, self._settled = self._settled, self._taken
        if self._made - earlier >= MOST_LEAD:
            self._wake_engine()
        await self._arrived.wait()
        self._arrived.clear()
        update, self._unread = self._unread, Update()
        self._taken += len(update.tokens)
        return update

    def cancel(self) -> None:
        self._criterion.interrupt()
        self._wake_engine()

    def receive(self, update: Update) -> None:
        unread = self._unread
        unread.text += update.text
        unread.tokens += update.tokens
        unread.scores += update.scores
        unread.status, unread.end = update.status, update.end
        self._arrived.set()

    def has_room(self) -> bool:
        return self._made - self._settled < MOST_LEAD

    def on_queued(self) -> None:
        self._post(Update(status={"state": "queued"}))

    def on_reading(self, done: int, total: int) -> None:
        self._post(Update(status={"state": "reading", "done": done, "total": total}))

    def on_token(self, choice: Choice) -> bool:
        scores = []
        if choice.logprob is not None:
            top = [self._named(*alternative) for alternative in choice.alternatives]
            scores.append(TokenScore(**self._named(choice.token, choice.logprob), top=top))
        self._post(Update(self._tracker.push(choice.token), [choice.token], scores))
        self._made += 1
        return self._tracker.stopped

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        self._post(Update(self._tracker.finish(), end=End(reason, error, counts)))

    def _named(self, token: int, logprob: float) -> Alternative:
        return Alternative(id=token, text=self._vocabulary.label(token), logprob=logprob)

    def _post(self, update: Update) -> None:
        self._courier.post(self, update, urgent=not self._spoke or update.end is not None)
        self._spoke |= bool(update.text)
