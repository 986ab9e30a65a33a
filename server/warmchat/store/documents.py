"""The JSON encoding that both stores use for metadata and events. Changing it needs a new FORMAT and a migration."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any, TypeVar

from warmchat.errors import StartupError
from warmchat.protocol.codecs import whole_characters
from warmchat.protocol.json_parts import json_parts
from warmchat.protocol.messages import Message
from warmchat.store.interface import Append, Encoded, Event, Meta, Stored
from warmchat.store.words import Words, words_of
from warmchat.workers import release_gil_for

Part = TypeVar("Part")

FORMAT = 2
ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))


def check_format(found: object, where: str) -> None:
    if str(found) not in map(str, range(1, FORMAT + 1)):
        raise StartupError(
            f"{where} has data format {found}, and this version of warmchat reads up to {FORMAT}: upgrade warmchat"
        )


def dump(document: Any) -> str:
    return ENCODER.encode(document)


def dump_meta(meta: Meta) -> str:
    return dump(asdict(meta))


def load_meta(text: str) -> Meta:
    return Meta(**json.loads(text))


def _event_fields(event: Event) -> list[Any]:
    return [event.seq, event.writer, event.frame, event.private]


def dump_event(event: Event) -> str:
    return dump(_event_fields(event))


def load_event(text: str) -> Event:
    return Event(*json.loads(text))


def encode(append: Append) -> Encoded:
    """Slow for a large append, so the journal calls it on another thread, and the stores then find the result."""
    if append.encoded:
        return append.encoded
    if not append.messages:
        return Encoded(list(map(dump_event, append.events)), [], Words({}, 0))
    latest = {message["id"]: message for message in append.messages}
    events = ["".join(json_parts(_event_fields(event))) for event in append.events]
    bodies = [(name, "".join(json_parts(each))) for name, each in latest.items()]
    return Encoded(events, bodies, words_of(latest.values()))


def load_title(text: str) -> str:
    """The stores read a bad byte as a lone surrogate."""
    return whole_characters(text)


def intact(load: Callable[[str], Part], text: str | None) -> Part | None:
    """None if the text is missing or damaged. The error is dropped, as it may quote a user's text."""
    release_gil_for(len(text or ""))
    try:
        return load(text) if text and (text.isascii() or text.encode()) else None  # a bad byte cannot be encoded
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None


def load_metadata(text: str | None) -> dict[str, Any]:
    return intact(lambda whole: dict(json.loads(whole)), text) or {}


def load_message(text: str) -> Message | None:
    message: Message = json.loads(text)
    return message if isinstance(message, dict) and "id" in message else None


def load_session(
    title: str,
    meta: str,
    messages: Iterable[tuple[str, str | None]],
    turns: dict[str, str],
    events: Iterable[str],
    metadata: str | None,
) -> Stored:
    """`messages` are pairs of an id and a body."""
    loaded_meta = intact(load_meta, meta)
    loaded_messages = {name: intact(load_message, body) for name, body in messages}
    loaded_events = [intact(load_event, event) for event in events]
    damaged = [f"message {name[:128]!a}" for name, message in loaded_messages.items() if not message]
    if not loaded_meta:
        damaged.append("its metadata")
    if not (loaded_events and all(loaded_events)):
        damaged.append("its events")
    return Stored(
        load_title(title),
        loaded_meta or Meta("", 0, 0),
        list(filter(None, loaded_messages.values())),
        turns,
        list(filter(None, loaded_events)),
        tuple(damaged),
        load_metadata(metadata),
    )
