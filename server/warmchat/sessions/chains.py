"""Stores the Responses API's responses.

A chain linked by `previous_response_id` is one session, in whose message tree each response is a branch.
"""

import re
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ROOT, Message
from warmchat.protocol.transcript import Transcript
from warmchat.sessions.amendments import computed, rewrite, turn_entries
from warmchat.sessions.log import SessionLog
from warmchat.sessions.placement import title_of
from warmchat.sessions.sizes import size_of
from warmchat.settings import Settings
from warmchat.store.interface import Meta
from warmchat.workers import on_thread_if_large

PREFIX = "resp_"


@dataclass(frozen=True, slots=True)
class ResponseId:
    """A response's id, which is also the turn key of its messages."""

    chain: str
    reply: str  # the id of the message that holds the response

    @classmethod
    def new(cls, chain: str | None = None) -> Self:
        return cls(chain or secrets.token_hex(12), secrets.token_hex(8))

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(PREFIX + "([0-9a-f]{24})([0-9a-f]{16})", text)
        return cls(match[1], match[2]) if match else None

    @property
    def session(self) -> str:
        return f"resp-{self.chain}"

    def __str__(self) -> str:
        return f"{PREFIX}{self.chain}{self.reply}"


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_session:
        text = f"input: the conversation would hold {size} bytes, and the limit is {settings.max_session}"
        raise Refusal("invalid", f"{text} (--max-session)", field="input")


def reply_of(transcript: Transcript, response: ResponseId) -> Message | None:
    message = transcript.messages.get(response.reply)
    return message if message and "response" in message else None


def default_title(transcript: Transcript) -> str:
    return title_of(transcript.messages.values())


async def add(log: SessionLog, messages: Sequence[Message], after: ResponseId | None) -> bool:
    """Store a response's input and then its reply. False if the one that it comes `after` is gone."""
    *inputs, reply = messages
    if reply["id"] in log.transcript.messages:  # already stored, by a write whose outcome was unknown
        return True
    if after and not reply_of(log.transcript, after):
        return False
    # A message of an unstored response may have been stored with another follow-up, and erased since.
    inputs = [message for message in inputs if message["id"] not in log.transcript.messages]
    added = [*inputs, reply]
    size = await on_thread_if_large(added, partial(size_of, added))
    model = reply["model"]
    meta = log.meta or Meta(model, time.time(), time.time())
    usage = {
        name: meta.usage.get(name, 0) + count for name, count in dict(reply["usage"]).items() if isinstance(count, int)
    }
    meta = replace(meta, model=model, updated=time.time(), head=reply["id"], size=meta.size + size, usage=usage)
    await log.write(turn_entries(reply["turn"], inputs, reply), meta, title=title_of(inputs), keep_from=log.seq)
    return True


def messages_needed_without(transcript: Transcript, response: ResponseId) -> set[str]:
    """The ids of the messages that other responses, or turns of the native protocol, depend on."""
    needed = {ROOT}
    for message in transcript.messages.values():
        is_other_response = "response" in message and message["id"] != response.reply
        is_native = "response" not in message and not message["turn"].startswith(PREFIX)
        if not (is_other_response or is_native):
            continue
        name = message["id"]
        while name not in needed:
            needed.add(name)
            name = transcript.messages[name]["parent"]
    return needed - {ROOT}


def _without_response(transcript: Transcript, response: ResponseId) -> list[Message]:
    """The messages that change when a response is deleted. The reply is last, so a failed deletion can be repeated."""
    needed, changed = messages_needed_without(transcript, response), []
    for message in transcript.path(response.reply):
        name = message["id"]
        if name not in needed:
            changed.append(
                Message(id=name, parent=message["parent"], turn=message["turn"], role=message["role"], content="")
            )
        elif name == response.reply:
            changed.append(message.copy())
            del changed[-1]["response"]
    return changed


async def remove(log: SessionLog, response: ResponseId) -> None:
    """Delete a response. Messages cannot be removed from a tree, so those that nothing else needs are emptied."""
    await rewrite(log, await computed(log, partial(_without_response, log.transcript, response)), drops_log=True)
