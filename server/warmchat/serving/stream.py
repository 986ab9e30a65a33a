"""The event loop's side of a reply."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from warmchat.protocol.messages import joined_pieces
from warmchat.serving.handover import Backpressure
from warmchat.serving.meter import ReplyMeter
from warmchat.serving.reply_validation import ReplyValidator
from warmchat.serving.updates import ReplyEnd, ReplyUpdate


class ReplyStream:
    """Merges a reply's updates until its consumer asks for them. Use it on the event loop only."""

    def __init__(
        self,
        backpressure: Backpressure,
        meter: ReplyMeter,
        interrupt: Callable[[], None],
        answer_now: Callable[[], None],
        validator: ReplyValidator | None,
        replayed_text: str,
        on_worker: Callable[[Callable[[], str | None]], Awaitable[str | None]],
    ) -> None:
        """`replayed_text` is what a resumed reply had already sent, which the validator must see too."""
        self._backpressure = backpressure
        self._meter = meter
        self._interrupt, self._answer_now = interrupt, answer_now
        self._validator = validator
        self._on_worker = on_worker
        self._text = replayed_text  # kept up to date only for a validator
        self._pending: ReplyUpdate | None = None
        self._has_pending = asyncio.Event()

    async def next(self, patience: float | None = None) -> ReplyUpdate:
        """Wait for all that is new, which after `patience` seconds may be nothing.

        This acknowledges the previous update, so store or send that one first.
        """
        self._backpressure.acknowledge()
        if patience is None:
            await self._has_pending.wait()
        else:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self._has_pending.wait()
        self._has_pending.clear()
        update, self._pending = self._pending or ReplyUpdate(), None
        self._backpressure.consume(update)
        if self._validator:
            self._text += update.text
            if update.end and self._needs_validation(update.end):
                if error := await self._on_worker(partial(self._validator.find_error, self._text, update.end.calls)):
                    update.end = replace(update.end, reason="error", error=error, calls=[])
                self._meter.record_end(update.end)
        return update

    def cancel(self) -> None:
        """Ask the engine to stop. The stream still yields an end."""
        self._interrupt()

    def answer_now(self) -> None:
        """Close the reply's reasoning after its next token, or as soon as it begins."""
        self._answer_now()

    def receive(self, update: ReplyUpdate) -> None:
        if update.tokens:
            self._meter.record_tokens(update.sampled_at)
        if update.end and not self._needs_validation(update.end):  # otherwise `next` decides the finish reason
            self._meter.record_end(update.end)
        if self._pending:
            self._pending.extend(update)
        else:
            self._pending = update
            if update.calls:
                update.calls = joined_pieces(update.calls)
        self._has_pending.set()

    def _needs_validation(self, end: ReplyEnd) -> bool:
        return self._validator is not None and end.reason == "stop"
