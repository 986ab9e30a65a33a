"""The sockets that are attached to one session."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from warmchat.assistants.binding import Binding, assistant_of
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Close
from warmchat.sessions.log import SessionLog, frame_of

CHANGED = "the stored session has changed"
FOREIGN = "this session is not a chat with the token's assistant"


class Subscriber(Protocol):
    binding: Binding | None

    @property
    def is_closing(self) -> bool:
        """Whether `close` has been called."""

    def send_ready(self, ready: Frame, missed: Iterable[Frame]) -> None:
        """Called once, before any `push`."""

    def push(self, frame: Frame) -> None: ...

    def send_paced(self, frames: Iterable[Frame]) -> asyncio.Future[None]:
        """Send large frames at the client's pace. The future completes when they are sent or the socket closes."""

    def close(self, code: Close, reason: str) -> None: ...


def _may_see(subscriber: Subscriber, assistant: str | None) -> bool:
    return subscriber.binding is None or subscriber.binding.name == assistant


class Sockets:
    def __init__(self) -> None:
        self._subscribers: set[Subscriber] = set()

    def __bool__(self) -> bool:
        return bool(self._subscribers)

    def add(self, subscriber: Subscriber, log: SessionLog, cursor: str | None) -> None:
        if log.meta and not _may_see(subscriber, log.meta.assistant):
            subscriber.close(Close.FOREIGN_ORIGIN, FOREIGN)
            return
        missed = log.since(cursor)
        ready: Frame = {"type": "ready", "session": log.key.id, "resumed": missed is not None}
        if missed is None:
            ready |= {"seq": log.seq, "cursor": log.cursor}
            ready |= {"head": log.transcript.head, "messages": list(log.transcript.messages.values())}
            if log.is_calling_tools:
                ready["tools"] = [{name: each[name] for name in each if name != "type"} for each in log.tool_statuses]
        else:
            ready |= {"seq": log.seq - len(missed), "cursor": cursor}
        subscriber.send_ready(ready, map(frame_of, missed or ()))
        self._subscribers.add(subscriber)

    def discard(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)

    def publish(self, frame: Frame) -> None:
        if frame.get("seq") == 1:  # the session has just been created, perhaps by an unrestricted client
            assistant = assistant_of(frame["messages"][0]) if frame["messages"] else None
            for subscriber in [each for each in self._subscribers if not _may_see(each, assistant)]:
                self._subscribers.remove(subscriber)
                subscriber.close(Close.FOREIGN_ORIGIN, FOREIGN)
        for subscriber in self._subscribers:
            subscriber.push(frame)

    def close(self, code: Close = Close.RESTARTING, reason: str = CHANGED) -> None:
        while self._subscribers:
            self._subscribers.pop().close(code, reason)
