"""A session at rest, with no log and no running turn, as an import or a backup has it."""

import secrets
from dataclasses import dataclass
from typing import Any

from warmchat.protocol.messages import Message, Timing, Usage, is_running
from warmchat.store.interface import Append, Event, Meta, SessionKey, Store
from warmchat.store.journal import Journal

NO_USAGE = Usage(prompt_tokens=0, cached_tokens=0, completion_tokens=0, proposed_tokens=0, accepted_tokens=0)


@dataclass(frozen=True, slots=True)
class WholeSession:
    key: SessionKey
    title: str
    meta: Meta
    metadata: dict[str, Any]
    turns: dict[str, str]
    messages: list[Message]  # each after its parent


def ended(message: Message) -> Message:
    """A reply that was copied while it ran becomes a cancelled one, with the text that it had."""
    if not is_running(message):
        return message
    timing = Timing(first_token_ms=None, total_ms=0.0)
    cancelled: Message = {**message, "reason": "cancelled", "usage": NO_USAGE, "timing": timing}
    cancelled.pop("partial_calls", None)
    return cancelled


async def create_session(store: Store, journal: Journal, session: WholeSession) -> bool:
    """Store it atomically. Returns False, and stores nothing, if its key is taken."""
    writer, turn = secrets.token_hex(6), secrets.token_hex(8)
    head = next(message for message in reversed(session.messages) if message["id"] == session.meta.head)
    # The first event is dropped at once. No cursor can then be resumed from, so every client is sent a snapshot.
    events = [
        Event(1, writer, {"type": "turn.started", "turn": turn, "messages": [], "amends": True}),
        Event(2, writer, {"type": "turn.done", "turn": turn, "message": head, "amends": True}),
    ]
    append = Append(
        session.key,
        writer,
        after=0,
        events=events,
        claim=True,
        title=session.title,
        meta=session.meta,
        messages=session.messages,
        turns=session.turns,
        keep_from=2,
        added=len(session.messages),
        metadata=session.metadata,
    )
    if await store.last_write(session.key):
        return False
    if not (is_created := await journal.write(append)):
        await store.unstage(append)
    return is_created
