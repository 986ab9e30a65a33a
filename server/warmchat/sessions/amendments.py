"""Changes to stored messages, and forks. Each function is for `Session.amend`.

A change is logged as a turn that generates nothing and sends the messages again, so every client shows it.
"""

import itertools
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from warmchat.prompt.compaction import Compaction
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import Message, text_of
from warmchat.protocol.transcript import Transcript
from warmchat.sessions.log import Entry, SessionLog
from warmchat.sessions.placement import title_of
from warmchat.sessions.sizes import size_of
from warmchat.store.documents import PART_BYTES, PART_MESSAGES
from warmchat.store.interface import Meta, Store
from warmchat.workers import on_thread_if_large

Result = TypeVar("Result")

ANY_SEND = "-"  # in place of the digest of a turn's frame, from which a short text could be guessed
CONTENT_FIELDS = ("reasoning", "response", "summary")  # beside `content` and the calls' arguments
TURNS_AT_ONCE = 1000  # whose digests are replaced in one write


class Replacement(NamedTuple):
    """New versions of some messages, which are written together."""

    messages: list[Message]
    growth: int  # of the session's size


async def computed(log: SessionLog, work: Callable[[], Result]) -> Result:
    """Run work that grows with a session's size, on a thread if that is large."""
    return await on_thread_if_large(log.transcript.messages, work)


def turn_entries(key: str, messages: Sequence[Message], head: Message, **fields: object) -> list[Entry]:
    return [
        ({"type": "turn.started", "turn": key, "messages": [*messages, head], **fields}, None),
        ({"type": "turn.done", "turn": key, "message": head, **fields}, None),
    ]


def _replacements(transcript: Transcript, changed: Sequence[Message]) -> list[Replacement]:
    """Split the changes so that no write holds up other sessions' replies."""
    replacements, touched = [Replacement([], 0)], 0
    for message in changed:
        old, new = size_of([transcript.messages[message["id"]]]), size_of([message])
        messages, growth = replacements[-1]
        if messages and (touched + max(old, new) > PART_BYTES or len(messages) == PART_MESSAGES):
            replacements.append(Replacement([message], new - old))
            touched = 0
        else:
            replacements[-1] = Replacement([*messages, message], growth + new - old)
        touched += max(old, new)
    return replacements


async def rewrite(
    log: SessionLog, changed: Sequence[Message], *, drops_log: bool = False, limit: int | None = None
) -> None:
    """Replace messages in their order. Many or large ones take several writes, so a failure may leave the last undone.

    With `drops_log`, no earlier event stays to show the messages as they were. `limit` is that of a session's size.
    """
    assert log.meta
    replacements = await computed(log, partial(_replacements, log.transcript, changed))
    growth = sum(each.growth for each in replacements)
    if limit is not None and growth > 0 and log.meta.size + growth > limit:
        raise Refusal("invalid", f"the session would hold over {limit} bytes (--max-session)")
    for replacement in replacements:
        transcript, by_id = log.transcript, {message["id"]: message for message in replacement.messages}
        head = by_id.pop(transcript.head, transcript.messages[transcript.head])
        entries = turn_entries(secrets.token_hex(8), list(by_id.values()), head, amends=True)
        meta = replace(log.meta, size=max(0, log.meta.size + replacement.growth))
        await log.write(entries, meta, keep_from=log.seq + 1 if drops_log else log.start_of_last_turn)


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
    await rewrite(log, [{**now[compaction.target], "summary": summary}])


async def annotate(
    log: SessionLog, name: str, metadata: dict[str, Any] | None, summary: str | None, limit: int
) -> None:
    """None leaves a field as it is, and an empty value removes it. `limit` is that of a session's size."""
    message = log.transcript.messages[name]
    if summary and message["role"] != "assistant":
        raise Refusal("invalid", "summary: only an assistant's message can have one", field="summary")
    given = {field: value for field, value in {"metadata": metadata, "summary": summary}.items() if value is not None}
    annotated = cast(Message, _without(message, *given) | {field: value for field, value in given.items() if value})
    outdated = [] if summary is None else await computed(log, partial(_unused_later_summaries, log.transcript, name))
    await rewrite(log, [*(_without(each, "summary") for each in outdated), annotated], limit=limit)


def _unused_later_summaries(transcript: Transcript, name: str) -> list[Message]:
    """They were written from this message's summary. No reply has used them, so they can be written again."""
    later = list(_descendants(transcript, name))
    used = {each["window"].get("summary") for each in later if "window" in each}
    return [each for each in later if "summary" in each and each["id"] not in used]


def _erased(message: Message) -> Message:
    erased: Message = {**_without(message, *CONTENT_FIELDS), "content": "", "erased": True}
    if calls := message.get("tool_calls"):  # they stay, as their results refer to them
        erased["tool_calls"] = [{**call, "function": {**call["function"], "arguments": "{}"}} for call in calls]
    return erased


def _summaries_that_may_hold(transcript: Transcript, message: Message) -> list[Message]:
    """The other messages whose summaries may have been written from this one.

    A summary covers its message's whole exchange, so it may be stored on an earlier message than one that it covers.
    Each later summary on any branch from there builds on it. A system prompt is read for every summary, even for one
    of the messages before it.
    """
    if message["role"] == "system" and "inline" not in message:
        covered = list(transcript.messages.values())
    else:
        exchange = itertools.takewhile(lambda each: each["role"] != "user", transcript.backwards(message["id"]))
        first = [message, *(each for each in exchange if each["role"] == "assistant")][-1]
        covered = [first, *_descendants(transcript, first["id"])]
    return [each for each in covered if "summary" in each and each is not message]


def _digests_to_replace(log: SessionLog, message: Message) -> list[tuple[str, str]]:
    """Those of the turn that sent the message, and of later ones, whose frames may have held it with a history."""
    keys = {message["turn"], *(each["turn"] for each in _descendants(log.transcript, message["id"]))}
    remembered = ((key, *log.turns[key].split()) for key in keys if key in log.turns)
    return [(key, f"{ANY_SEND} {reply}") for key, digest, reply in remembered if digest != ANY_SEND]


async def erase(log: SessionLog, store: Store, name: str) -> None:
    """Each step can be repeated, so a caller who got no answer can ask again."""
    transcript, message = log.transcript, log.transcript.messages[name]
    summary = await store.summary(log.key)
    if summary and summary.title and (summary.title == title_of([message]) or summary.title in text_of(message)):
        await store.rename(log.key, title_of(each for each in transcript.messages.values() if each["id"] != name))
    digests = await computed(log, partial(_digests_to_replace, log, message))
    for start in range(0, len(digests), TURNS_AT_ONCE):
        await log.write(turns=dict(digests[start : start + TURNS_AT_ONCE]))
    summarised = await computed(log, partial(_summaries_that_may_hold, transcript, message))
    await rewrite(log, [*(_without(each, "summary") for each in summarised), _erased(message)], drops_log=True)


def fork_of(transcript: Transcript, end: str) -> tuple[list[Message], int]:
    """The messages of a fork, and their size."""
    path = [_without(message, "response") if "response" in message else message for message in transcript.path(end)]
    return path, size_of(path)


async def start_fork(log: SessionLog, source: Meta, path: list[Message], size: int) -> bool:
    """False if the session exists. It keeps `created`, as templates are given that day, and so does the prompt."""
    if log.meta:
        return False
    *earlier, head = path
    meta = Meta(head.get("model", source.model), source.created, time.time(), head["id"], size)
    entries = turn_entries(secrets.token_hex(8), earlier, head, amends=True)
    await log.write(entries, meta, title=title_of(path), keep_from=len(entries))
    return True
