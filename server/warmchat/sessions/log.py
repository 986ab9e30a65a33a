"""One session's stored state, mirrored in memory. Nothing changes here until the store has it."""

import asyncio
import logging
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from warmchat.protocol.codecs import Frame
from warmchat.protocol.transcript import Transcript, messages_in
from warmchat.store.interface import Append, Event, Meta, SessionKey, Stored, StoreUnavailable
from warmchat.store.journal import Journal

log = logging.getLogger(__name__)

EMPTY_CURSOR = "0"
RETRY_SECONDS = 0.25

Entry = tuple[Frame, dict[str, Any] | None]  # an event's public and private parts


class Superseded(Exception):
    """The store no longer holds what this log does: it has another writer, or has lost its tail."""


def cursor_of(event: Event) -> str:
    return f"{event.seq}.{event.writer}"


def frame_of(event: Event) -> Frame:
    return {**event.frame, "seq": event.seq, "cursor": cursor_of(event)}


def transcript_of(stored: Stored) -> Transcript:
    transcript = Transcript(stored.messages, stored.meta.head)
    if running := transcript.running:
        deltas = [event.frame for event in stored.events if event.frame["type"] == "delta"]
        own = [delta for delta in deltas if delta["turn"] == running["turn"]]
        whole = {name: "".join(delta.get(name, "") for delta in own) for name in ("text", "reasoning")}
        transcript.apply({"type": "delta", **whole})
    return transcript


class SessionLog:
    """It has one writer at a time, and after a failed write must be `reset` before the next."""

    def __init__(self, key: SessionKey, journal: Journal, publish: Callable[[Frame], None]) -> None:
        self.key, self._journal, self._publish = key, journal, publish
        self.reset(None)
        self.stale = True
        self.paused = False  # a patient write is waiting for the store

    def reset(self, stored: Stored | None) -> None:
        self.transcript = transcript_of(stored) if stored else Transcript()
        self.meta = stored.meta if stored else None
        self.turns = stored.turns if stored else {}
        self.events = stored.events if stored else []
        self.stale = False
        # A new token fences off any write of ours that is still on its way.
        self._writer, self._claimed = secrets.token_hex(6), False

    @property
    def seq(self) -> int:
        return self.events[-1].seq if self.events else 0

    @property
    def cursor(self) -> str:
        return cursor_of(self.events[-1]) if self.events else EMPTY_CURSOR

    @property
    def running_turn(self) -> str | None:
        last = self.events[-1].frame if self.events else None
        return last["turn"] if last and last["type"] != "turn.done" else None

    def since(self, cursor: str | None) -> list[Event] | None:
        """The events after the cursor's, or None if the log does not hold that very event."""
        if cursor == EMPTY_CURSOR:
            return self.events[:] if len(self.events) == self.seq else None
        index = next((index for index, event in enumerate(self.events) if cursor_of(event) == cursor), None)
        return None if index is None else self.events[index + 1 :]

    def follow(self, event: Event) -> bool:
        """Take in an event from the store's feed. False if events are missing before it."""
        if event.writer == self._writer or event.seq <= self.seq:
            return True
        self.stale = True  # the private state is the other writer's now
        if event.seq > self.seq + 1:
            return False
        self._apply(event)
        return True

    async def write(
        self,
        entries: Sequence[Entry] = (),
        meta: Meta | None = None,
        *,
        patient: bool = False,
        title: str = "",
        turns: dict[str, str] | None = None,
        keep_from: int = 0,
    ) -> None:
        """Store, then send. A `patient` write waits for as long as the store is unavailable."""
        events = [Event(seq, self._writer, *entry) for seq, entry in enumerate(entries, self.seq + 1)]
        messages = [message for event in events for message in messages_in(event.frame)]
        append = Append(
            self.key, self._writer, self.seq, events, not self._claimed, title, meta, messages, turns or {}, keep_from
        )
        try:
            if not await self._commit(append, patient) or self.seq != append.after:
                raise Superseded
        except BaseException:
            self.stale = True
            raise
        finally:
            self.paused = False
        self._claimed, self.meta = True, meta or self.meta
        self.turns.update(append.turns)
        for event in events:
            self._apply(event)
        if keep_from:
            self.events = [event for event in self.events if event.seq >= keep_from]

    async def _commit(self, append: Append, patient: bool) -> bool:
        while True:
            try:
                return await self._journal.write(append)
            except StoreUnavailable as error:
                if not patient:
                    raise
                if not self.paused:
                    log.warning("A reply is paused until the store is back: %s", error)
                self.paused = True
                await asyncio.sleep(RETRY_SECONDS)

    def _apply(self, event: Event) -> None:
        self.events.append(event)
        self.transcript.apply(event.frame)
        self._publish(frame_of(event))
