"""The JSON encoding that both stores use for metadata and events. Changing it needs a new FORMAT and a migration."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, TypeVar

from warmchat.errors import StartupError
from warmchat.protocol.codecs import Frame, whole_characters
from warmchat.protocol.json_parts import json_parts
from warmchat.protocol.messages import Message, is_running
from warmchat.protocol.transcript import messages_in
from warmchat.store.interface import Append, Encoded, Event, Meta, Row, Stored
from warmchat.store.words import words_of
from warmchat.workers import is_large, release_gil_for

Loaded = TypeVar("Loaded")

FORMAT = 3
PART_BYTES, PART_MESSAGES = 1 << 20, 256  # the most in one staged write, but for a single larger message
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


def _mapped(frame: Frame, change: Callable[[Any], Any]) -> Frame:
    """An event's frame, with `change` applied to each of its messages."""
    if "message" in frame:
        return frame | {"message": change(frame["message"])}
    return frame | {"messages": list(map(change, frame["messages"]))}


def dump_event(event: Event) -> str:
    """A large event is stored with its messages' ids in their place, so that the store holds each message once.

    A running reply stays in the event, because its deltas follow on from the text that it had then.
    """
    if not (messages_in(event.frame) and is_large(event.frame)):
        return dump([event.seq, event.writer, event.frame, event.private])
    frame = _mapped(event.frame, lambda message: message if is_running(message) else message["id"])
    return "".join(json_parts([event.seq, event.writer, frame, event.private]))


def load_event(text: str) -> Event:
    return Event(*json.loads(text))


def lacks_messages(event: Event) -> bool:
    """Whether it has ids in place of messages. Only a load of the whole session puts the messages back."""
    messages: list[Any] = messages_in(event.frame)
    return any(isinstance(each, str) for each in messages)


def _with_messages(event: Event | None, messages: Mapping[str, Message | None]) -> Event | None:
    """None if the event or one of its messages is damaged."""
    if not (event and lacks_messages(event)):
        return event
    frame = _mapped(event.frame, lambda each: messages.get(each) if isinstance(each, str) else each)
    return replace(event, frame=frame) if all(messages_in(frame)) else None


def parts_of(messages: Iterable[Message], stageable: int) -> Iterator[list[Row]]:
    """Encode messages as one or more parts. The last part has all that follow the first `stageable`."""
    rows: list[Row] = []
    size = 0
    for index, message in enumerate(messages):
        row = Row(message["id"], "".join(json_parts(message)), words_of(message))
        if 0 < index <= stageable and (size + len(row.body) > PART_BYTES or len(rows) == PART_MESSAGES):
            yield rows
            rows, size = [], 0
        rows.append(row)
        size += len(row.body)
    yield rows


def encode(append: Append) -> Encoded:
    """Slow for a large append, so the journal encodes that on another thread, and the stores then find the result."""
    if append.encoded:
        return append.encoded
    return Encoded(list(map(dump_event, append.events)), next(parts_of(append.messages, 0)))


def load_title(text: str) -> str:
    """The stores read a bad byte as a lone surrogate."""
    return whole_characters(text)


def intact(load: Callable[[str], Loaded], text: str | None) -> Loaded | None:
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
    loaded_events = [_with_messages(intact(load_event, event), loaded_messages) for event in events]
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
