"""Changes to stored messages, and forks. Each function is for `Session.amend`.

A change is logged as a turn that generates nothing and sends the messages again, so every client shows it.
"""

import itertools
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from warmchat.prompt.compaction import Compaction
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.transcript import Transcript
from warmchat.sessions.log import Entry, SessionLog
from warmchat.sessions.placement import title_of
from warmchat.store.interface import Meta, Store

ANY_SEND = "-"  # in place of the digest of a turn's frame, from which a short text could be guessed
CONTENT_FIELDS = ("reasoning", "response", "summary")  # beside `content` and the calls' arguments


def size_of(messages: Sequence[Message]) -> int:
    return sum(len(json.dumps(message, ensure_ascii=False).encode()) for message in messages)


def turn_entries(key: str, messages: Sequence[Message], head: Message, **fields: object) -> list[Entry]:
    return [
        ({"type": "turn.started", "turn": key, "messages": [*messages, head], **fields}, None),
        ({"type": "turn.done", "turn": key, "message": head, **fields}, None),
    ]


async def rewrite(
    log: SessionLog,
    changed: Sequence[Message],
    *,
    freed: int | None = None,
    drops_log: bool = False,
    turns: dict[str, str] | None = None,
) -> None:
    """With `drops_log`, no earlier event stays to show the messages as they were."""
    assert log.meta
    transcript, by_id = log.transcript, {message["id"]: message for message in changed}
    if freed is None:
        freed = size_of([transcript.messages[name] for name in by_id]) - size_of(changed)
    head = by_id.pop(transcript.head, transcript.messages[transcript.head])
    entries = turn_entries(secrets.token_hex(8), list(by_id.values()), head, amends=True)
    meta = replace(log.meta, size=max(0, log.meta.size - freed))
    await log.write(entries, meta, turns=turns, keep_from=log.seq + 1 if drops_log else 0)


def _without(message: Message, *fields: str) -> Message:
    return cast(Message, {name: value for name, value in message.items() if name not in fields})


def _descendants(transcript: Transcript, name: str) -> Iterator[Message]:
    unseen = list(transcript.children.get(name, ()))
    while unseen:
        yield transcript.messages[name := unseen.pop()]
        unseen += transcript.children.get(name, ())


async def add_summary(log: SessionLog, compaction: Compaction, summary: str) -> None:
    """Unless a message that it was written from has been erased since, or has had its own summary changed."""
    now = log.transcript.messages
    for source in compaction.sources:
        if source["id"] not in now or any(now[source["id"]].get(f) != source.get(f) for f in ("erased", "summary")):
            return
    await rewrite(log, [{**now[compaction.target], "summary": summary}], freed=-len(summary.encode()))


async def annotate(
    log: SessionLog, name: str, metadata: dict[str, Any] | None, summary: str | None, limit: int
) -> None:
    """None leaves a field as it is, and an empty value removes it. `limit` is that of a session's size."""
    assert log.meta
    message = log.transcript.messages[name]
    if summary and message["role"] != "assistant":
        raise Refusal("invalid", "summary: only an assistant's message can have one", field="summary")
    given = {field: value for field, value in {"metadata": metadata, "summary": summary}.items() if value is not None}
    changed = [cast(Message, _without(message, *given) | {field: value for field, value in given.items() if value})]
    if (growth := size_of(changed) - size_of([message])) > 0 and log.meta.size + growth > limit:
        raise Refusal("invalid", f"the session would hold over {limit} bytes (--max-session)")
    if summary is not None:  # a later one that no reply has used was written from the old text, and is written again
        later = list(_descendants(log.transcript, name))
        used = {each["window"].get("summary") for each in later if "window" in each}
        changed += [_without(each, "summary") for each in later if "summary" in each and each["id"] not in used]
    await rewrite(log, changed)


def _erased(message: Message) -> Message:
    erased: Message = {**_without(message, *CONTENT_FIELDS), "content": "", "erased": True}
    if calls := message.get("tool_calls"):  # they stay, as their results refer to them
        erased["tool_calls"] = [{**call, "function": {**call["function"], "arguments": "{}"}} for call in calls]
    return erased


async def erase(log: SessionLog, store: Store, name: str) -> None:
    """Each step can be repeated, so a caller who got no answer can ask again."""
    transcript, message = log.transcript, log.transcript.messages[name]
    summary = await store.summary(log.key)
    if summary and summary.title and (summary.title == title_of([message]) or summary.title in text_of(message)):
        await store.rename(log.key, title_of(each for each in transcript.messages.values() if each["id"] != name))

    # A summary covers its message's whole exchange, so one on an earlier message of this exchange goes too.
    earlier = itertools.takewhile(lambda each: each["role"] != "user", transcript.backwards(name))
    summarised = [each for each in (*earlier, *_descendants(transcript, name)) if "summary" in each]
    changed = [*(_without(each, "summary") for each in summarised), _erased(message)]
    # A frame may have held the message again, with the rest of a history.
    keys = {message["turn"], *(each["turn"] for each in _descendants(transcript, name))}
    turns = {key: f"{ANY_SEND} {log.turns[key].split()[1]}" for key in keys if key in log.turns}
    await rewrite(log, changed, drops_log=True, turns=turns)


async def start_fork(log: SessionLog, source: Meta, title: str, path: list[Message], size: int) -> bool:
    """False if the session exists. It keeps `created`, as templates are given that day, and so does the prompt."""
    if log.meta:
        return False
    *earlier, head = [_without(message, "response") for message in path]
    meta = Meta(head.get("model", source.model), source.created, time.time(), head["id"], size)
    entries = turn_entries(secrets.token_hex(8), earlier, head, amends=True)
    await log.write(entries, meta, title=title, keep_from=len(entries))
    return True
