"""One session's stored state, mirrored in memory. Nothing changes here until the store has it."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from warmchat.assistants.binding import assistant_of
from warmchat.protocol.codecs import Frame
from warmchat.protocol.messages import Message
from warmchat.protocol.transcript import Transcript, messages_in
from warmchat.sessions.inheritance import Inheritances
from warmchat.store.documents import lacks_messages
from warmchat.store.interface import (
    Append,
    Event,
    Hold,
    Meta,
    SessionDamaged,
    SessionKey,
    Store,
    Stored,
    StoreUnavailable,
)
from warmchat.store.journal import Journal
from warmchat.workers import is_large

log = logging.getLogger(__name__)

EMPTY_CURSOR = "0"
RETRY_SECONDS = 0.25

Entry = tuple[Frame, dict[str, Any] | None]  # an event's public and private parts


class Superseded(Exception):
    """The store no longer matches this log: another server has written, the store lost events, or our lease expired."""


def cursor_of(event: Event) -> str:
    return f"{event.seq}.{event.writer}"


def frame_of(event: Event) -> Frame:
    return {**event.frame, "seq": event.seq, "cursor": cursor_of(event)}


def _step_events(events: Sequence[Event]) -> list[Event]:
    """Those since a turn last started, took a step or ended."""
    return list(itertools.takewhile(lambda event: event.frame["type"] in ("delta", "tool"), reversed(events)))[::-1]


def transcript_of(stored: Stored) -> Transcript:
    transcript = Transcript(stored.messages, stored.meta.head)
    if transcript.running:
        turn_deltas = [event.frame for event in _step_events(stored.events) if event.frame["type"] == "delta"]
        whole = {name: "".join(delta.get(name, "") for delta in turn_deltas) for name in ("text", "reasoning")}
        calls = [piece for delta in turn_deltas for piece in delta.get("calls", ())]
        transcript.apply({"type": "delta", "calls": calls, **whole})
    return transcript


class SessionLog:
    """Only one task may write at a time, and after a failed write the log must be reloaded before the next."""

    def __init__(
        self,
        key: SessionKey,
        store: Store,
        journal: Journal,
        publish: Callable[[Frame], None],
        on_divergence: Callable[[], None],
    ) -> None:
        """`on_divergence` is called if the stored events turn out not to continue from those already published."""
        self.key, self._store, self._journal, self._publish, self._on_divergence = (
            key,
            store,
            journal,
            publish,
            on_divergence,
        )
        self.reset(None)
        self.stale = True
        self.paused = False  # a write with `retry` is waiting for the store
        self._received_during_load: list[Event] | None = None  # a list only while `reload` runs

    def reset(self, stored: Stored | None, transcript: Transcript | None = None) -> None:
        """`transcript` is that of `stored`, if it has been built already."""
        self.transcript = transcript or (transcript_of(stored) if stored else Transcript())
        self.inheritances = Inheritances(self.transcript)
        self.meta = stored.meta if stored else None
        self.turns = stored.turns if stored else {}
        self.events = stored.events if stored else []
        self.stale = False  # the log must be reloaded before the next write
        self.in_doubt = False  # it must be reloaded now, since the store may hold unpublished events
        # A new writer token fences off any earlier write of ours that is still in flight.
        self._writer, self._claimed, self._may_hold_lease = secrets.token_hex(6), False, False

    def mark_in_doubt(self) -> None:
        self.stale = self.in_doubt = True

    async def reload(self) -> None:
        if hold := self.hold:  # otherwise we would have to wait for our own lease to expire
            await self._store.leases.release([hold])
        received: list[Event] = []
        self._received_during_load = received
        was_in_doubt, self.in_doubt = self.in_doubt, False
        try:
            stored = await self._store.load(self.key)
            if stored and stored.damaged:
                log.error("A stored session is damaged", extra={"session": self.key.id, "parts": len(stored.damaged)})
                self._on_divergence()
                raise SessionDamaged(stored.damaged)
            transcript = (
                await asyncio.to_thread(transcript_of, stored) if stored and is_large(stored.messages) else None
            )
        except BaseException:
            self.in_doubt |= was_in_doubt or bool(received)
            raise
        finally:
            self._received_during_load = None
        cursor, became_in_doubt = self.cursor, self.in_doubt
        self.reset(stored, transcript)
        if (missed := self.since(cursor)) is None:
            self._on_divergence()
        for event in missed or ():
            self._publish(frame_of(event))
        for event in received:
            self.apply_remote(event)
        if became_in_doubt:
            self.mark_in_doubt()

    async def is_current(self) -> bool:
        """Ask the store whether the session is still as this log has it."""
        found = await self._store.last_write(self.key)
        if not (found and self.events):
            return not (found or self.events)
        return found in ((self.seq, self._writer), (self.seq, self.events[-1].writer))

    async def is_owned(self) -> bool:
        """Ask the store whether this log is still the session's writer."""
        found = await self._store.last_write(self.key)
        return found is not None and found[1] == self._writer

    @property
    def hold(self) -> Hold | None:
        """The lease that we hold, or may hold if a write's outcome is unknown."""
        return Hold(self.key, self._writer) if self._may_hold_lease else None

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

    @property
    def is_calling_tools(self) -> bool:
        """Whether the running turn is between two of its replies."""
        head = self.transcript.messages.get(self.transcript.head)
        return head is not None and head["turn"] == self.running_turn and head.get("reason") == "tool_calls"

    @property
    def step_events(self) -> list[Event]:
        """The deltas of the running reply, or the tool events of the calls that the running turn is making."""
        return _step_events(self.events)

    @property
    def tool_statuses(self) -> list[Frame]:
        """The latest event of each of those calls."""
        frames = (event.frame for event in self.step_events if event.frame["type"] == "tool")
        return list({frame["call"]: frame for frame in frames}.values())

    @property
    def start_of_last_turn(self) -> int:
        """What a new turn gives as `keep_from`, so that a client that is slightly behind can still resume."""
        return next((event.seq - 1 for event in reversed(self.events) if event.frame["type"] == "turn.started"), 0)

    def since(self, cursor: str | None) -> list[Event] | None:
        """The events after the cursor's, or None if the log does not hold that very event."""
        if cursor == EMPTY_CURSOR:
            return self.events[:] if len(self.events) == self.seq else None
        index = next((index for index, event in enumerate(self.events) if cursor_of(event) == cursor), None)
        return None if index is None else self.events[index + 1 :]

    def apply_remote(self, event: Event) -> bool:
        """Apply an event from the store's feed, and return whether it was new.

        Only an event from the writer of our last event is sure to continue from it. For any other, the store may have
        lost its latest events meanwhile, so the log is marked as in doubt.
        """
        if self._received_during_load is not None:
            self._received_during_load.append(event)
            return False
        back = self.seq - event.seq
        if event.writer == self._writer or back >= len(self.events):
            return False
        if back >= 0 and self.events[-1 - back].writer == event.writer:
            return False
        self.stale = True  # the other writer has changed state that events do not carry
        follows_on = back == -1 and self.events and self.events[-1].writer == event.writer
        if self.in_doubt or not follows_on or lacks_messages(event):
            self.mark_in_doubt()
        else:
            self._apply(event)
        return True

    async def write(
        self,
        entries: Sequence[Entry] = (),
        meta: Meta | None = None,
        *,
        retry: bool = False,
        title: str = "",
        turns: dict[str, str] | None = None,
        keep_from: int = 0,
    ) -> None:
        """Store the events, then publish them. With `retry`, wait for as long as the store is unavailable."""
        events = [Event(seq, self._writer, *entry) for seq, entry in enumerate(entries, self.seq + 1)]
        messages, added = self._changed_messages(events)
        if meta and messages and not self.seq:
            meta = replace(meta, assistant=assistant_of(messages[0]))
        leased = events[-1].frame["type"] != "turn.done" if events else self.running_turn is not None
        append = Append(
            self.key,
            self._writer,
            self.seq,
            events,
            not self._claimed,
            title,
            meta,
            messages,
            turns or {},
            keep_from,
            leased,
            added,
        )
        self._may_hold_lease |= leased
        try:
            if not await self._commit(append, retry) or self.seq != append.after:
                raise Superseded
        except BaseException:
            self.mark_in_doubt()
            raise
        finally:
            self.paused = False
        self._claimed, self.meta, self._may_hold_lease = True, meta or self.meta, leased
        self.turns.update(append.turns)
        for event in events:
            self._apply(event)
        if keep_from:
            self.events = [event for event in self.events if event.seq >= keep_from]

    def _changed_messages(self, events: Sequence[Event]) -> tuple[list[Message], int]:
        """Those that the events add or replace, and how many of the first are new."""
        latest = {message["id"]: message for event in events for message in messages_in(event.frame)}
        if not latest:
            return [], 0
        known = self.transcript.messages
        messages = [message for name, message in latest.items() if known.get(name) is not message]
        return messages, sum(1 for _ in itertools.takewhile(lambda message: message["id"] not in known, messages))

    async def _commit(self, append: Append, retry: bool) -> bool:
        while True:
            try:
                return await self._journal.write(append)
            except StoreUnavailable as error:
                if not retry:
                    raise
                if not self.paused:
                    log.warning("A reply is paused until the store is back: %s", error)
                self.paused = True
                await asyncio.sleep(RETRY_SECONDS)

    def _apply(self, event: Event) -> None:
        self.events.append(event)
        self.transcript.apply(event.frame)
        self._publish(frame_of(event))
