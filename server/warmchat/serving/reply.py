"""A reply on its way from the engine's thread to the event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from warmchat.engine.sequence import Counts
from warmchat.engine.stopping import Reason, StoppingCriterion
from warmchat.output.detokenizer import Detokenizer
from warmchat.output.vocabulary import Vocabulary
from warmchat.protocol.messages import Alternative, Call, PromptScore, TokenScore
from warmchat.sampling.params import Choice
from warmchat.serving.meter import Meter

MOST_LEAD = 64  # tokens that the engine may run ahead of a reply's reader
ROW_WEIGHT = 3  # tokens that a row of logits counts as
PACE_SECONDS = 0.03  # between deliveries, unless a reply begins or ends


@dataclass(frozen=True, slots=True)
class End:
    reason: Reason
    error: str | None = None
    counts: Counts = field(default_factory=Counts)
    calls: list[Call] = field(default_factory=list)
    prompt_scores: list[PromptScore] | None = None

    @property
    def told_reason(self) -> Reason | Literal["tool_calls"]:
        return "tool_calls" if self.calls and self.reason == "stop" else self.reason


@dataclass(slots=True)
class Update:
    """Replaying `tokens` through a tracker gives exactly `text` and `reasoning`, apart from what the end releases."""

    text: str = ""
    reasoning: str = ""
    tokens: list[int] = field(default_factory=list)
    scores: list[TokenScore] = field(default_factory=list)
    logits: list[dict[str, Any]] = field(default_factory=list)  # the fields of their frames
    thought: int = 0  # leading tokens, up to the last that gave reasoning
    status: dict[str, Any] | None = None
    end: End | None = None
    posted_at: float = 0.0

    @property
    def weight(self) -> int:
        return len(self.tokens) + ROW_WEIGHT * len(self.logits)


def _logits(position: int, choice: Choice) -> list[dict[str, Any]]:
    if choice.logits is None:
        return []
    return [{"position": position, "id": choice.token, "data": choice.logits.astype("<f4").tobytes()}]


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
        tracker: Detokenizer,
        vocabulary: Vocabulary,
        criterion: StoppingCriterion,
        courier: Courier,
        wake_engine: Callable[[], None],
        position: int,
        meter: Meter,
    ) -> None:
        """`position` is that of the next token."""
        self._position, self._meter = position, meter
        self._prompt_scores: list[PromptScore] | None = None
        self._unscored = 0
        self._check: Callable[[str, list[Call]], str | None] | None = None
        self._text = ""
        self._tracker, self._vocabulary, self._criterion = tracker, vocabulary, criterion
        self._courier, self._wake_engine = courier, wake_engine
        self._spoke = False
        self._unread = Update()
        self._arrived = asyncio.Event()
        # Sums of weights. Each has one writer.
        self._made = self._taken = self._settled = 0

    async def next(self) -> Update:
        """All that has happened since the last call, which this call takes to be safely dealt with."""
        earlier, self._settled = self._settled, self._taken
        if self._made - earlier >= MOST_LEAD:
            self._wake_engine()
        await self._arrived.wait()
        self._arrived.clear()
        update, self._unread = self._unread, Update()
        self._taken += update.weight
        if self._check:
            self._text += update.text
            if (end := update.end) and end.reason == "stop":
                if fault := await asyncio.to_thread(self._check, self._text, end.calls):
                    end = update.end = replace(end, reason="error", error=fault, calls=[])
                self._meter.count_end(end.told_reason, end.counts)
        return update

    def check_with(self, check: Callable[[str, list[Call]], str | None], said: str) -> None:
        """`check` is shown a reply that ends by itself, and may fail it. `said` is its text from before a recovery."""
        self._check, self._text = check, said

    def begin_prompt_scores(self, tokens: list[int]) -> None:
        """Before the engine has the reply. `tokens` are those to be listed; nothing predicts the first."""
        label = self._vocabulary.label
        self._prompt_scores = [PromptScore(id=token, text=label(token), logprob=None, top=[]) for token in tokens[:1]]
        self._unscored = len(tokens[1:])

    def cancel(self) -> None:
        self._criterion.interrupt()
        self._wake_engine()

    def receive(self, update: Update) -> None:
        if update.tokens:
            self._meter.count_token(update.posted_at)
        if (end := update.end) and not (self._check and end.reason == "stop"):  # which `next` may yet fail
            self._meter.count_end(end.told_reason, end.counts)
        unread = self._unread
        unread.text += update.text
        unread.reasoning += update.reasoning
        unread.logits += update.logits
        unread.thought = len(unread.tokens) + update.thought if update.thought else unread.thought
        unread.tokens += update.tokens
        unread.scores += update.scores
        unread.status, unread.end = update.status, update.end
        self._arrived.set()

    def has_room(self) -> bool:
        return self._made - self._settled < MOST_LEAD

    def on_queued(self) -> None:
        self._post(Update(status={"state": "queued"}))

    def on_prefill(self, done: int, total: int) -> None:
        self._post(Update(status={"state": "reading", "done": done, "total": total}))

    def on_prompt_token(self, position: int, choice: Choice) -> None:
        if self._prompt_scores is not None:
            self._prompt_scores += [PromptScore(**score) for score in self._scores(choice)]
            self._unscored -= 1
        if logits := _logits(position, choice):
            self._post(Update(logits=logits))

    def on_token(self, choice: Choice) -> bool:
        piece, logits = self._tracker.push(choice.token), _logits(self._position, choice)
        self._post(Update(*piece, [choice.token], self._scores(choice), logits, int(bool(piece.reasoning))))
        self._position += 1
        return self._tracker.stopped

    def on_end(self, reason: Reason, counts: Counts, error: str | None) -> None:
        piece = self._tracker.finish(is_whole=reason == "stop")
        prompt_scores = None if self._unscored else self._prompt_scores
        self._post(Update(*piece, end=End(reason, error, counts, self._tracker.calls, prompt_scores)))

    def _scores(self, choice: Choice) -> list[TokenScore]:
        if choice.logprob is None:
            return []
        top = [self._named(*alternative) for alternative in choice.alternatives]
        return [TokenScore(**self._named(choice.token, choice.logprob), top=top)]

    def _named(self, token: int, logprob: float) -> Alternative:
        return Alternative(id=token, text=self._vocabulary.label(token), logprob=logprob)

    def _post(self, update: Update) -> None:
        update.posted_at = time.monotonic()
        self._courier.post(self, update, urgent=not self._spoke or update.end is not None)
        self._spoke |= bool(update.text or update.reasoning)
        self._made += update.weight
