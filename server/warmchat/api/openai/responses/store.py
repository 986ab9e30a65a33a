"""Finds, stores and deletes one identity's responses. A WebSocket also keeps its unstored responses in memory."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.errors import ApiError
from warmchat.protocol.errors import Refusal
from warmchat.protocol.messages import ROOT, Message
from warmchat.serving.input_processor import ConversationCache
from warmchat.sessions import chains
from warmchat.sessions.amendments import computed
from warmchat.sessions.chains import ResponseId
from warmchat.sessions.erasure_watchers import TextRemoved
from warmchat.sessions.log import SessionLog
from warmchat.sessions.session_kv import cache_name
from warmchat.sessions.tasks import retrieve_exception
from warmchat.store.interface import Erasure, SessionKey, StoreUnavailable

MAX_UNSTORED = 16


@dataclass(frozen=True, slots=True)
class Unstored:
    """The messages of some responses with `store: false`. The stored ones before them are read again at each use."""

    after: ResponseId | None = None  # the stored response that they follow
    messages: Sequence[Message] = ()
    size: int = 0
    today: date = field(default_factory=date.today)
    # The sessions in which a follow-up has stored any of these messages. Follow-ups that start alike share this set.
    copied_to: set[SessionKey] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class History:
    """The conversation that a response continues."""

    unstored: Unstored = field(default_factory=Unstored)
    stored_path: Sequence[Message] = ()  # up to `unstored.after`
    stored_size: int = 0
    tokenizer_cache: ConversationCache | None = None
    is_busy: bool = False  # a turn of the native protocol is running in its session

    @property
    def path(self) -> list[Message]:
        return [*self.stored_path, *self.unstored.messages]

    @property
    def size(self) -> int:
        return self.stored_size + self.unstored.size

    @property
    def last_stored(self) -> ResponseId | None:
        return self.unstored.after

    @property
    def today(self) -> date:
        return self.unstored.today


def previous_not_found() -> ApiError:
    text = "previous_response_id: there is no such response; send the whole input without it"
    return ApiError(400, "previous_response_not_found", text, "previous_response_id")


def _linked(messages: Sequence[Message], parent: str, response: ResponseId) -> list[Message]:
    linked = []
    for original in messages:
        message = original.copy()
        message["parent"], message["turn"] = parent, str(response)
        if message["id"] != response.reply:
            message.pop("response", None)
        linked.append(message)
        parent = message["id"]
    return linked


class ResponseStore:
    def __init__(self, backend: Backend, owner: str) -> None:
        self._backend, self._owner = backend, owner
        self._unstored: dict[str, Unstored] = {}  # by response, the oldest first

    def cache_name(self, response: ResponseId) -> str:
        return cache_name(self._key(response))

    async def find(self, text: str) -> History | None:
        if unstored := self._unstored.get(text):
            stored = await self._find_stored(unstored.after) if unstored.after else History()
            return replace(stored, unstored=unstored) if stored and text in self._unstored else None
        return await self._find_stored(response) if (response := ResponseId.parse(text)) else None

    @asynccontextmanager
    async def continuing(self, previous: str | None) -> AsyncIterator[History]:
        """Find the history of a follow-up. If any of it is erased or deleted, the block is stopped with an error."""
        history = await self.find(previous) if previous else History()
        if history is None:
            raise previous_not_found()
        watchers = self._backend.services.erasure_watchers
        try:
            async with watchers.stopping(self._owner, partial(self._is_affected, history)):
                yield history
        except TextRemoved as removed:
            if removed.erasure.is_of_identity:
                raise ApiError(409, "conflict", "this identity was deleted meanwhile") from None
            if removed.erasure.message in (None, history.last_stored and history.last_stored.reply):
                raise previous_not_found() from None
            raise ApiError(409, "conflict", "a message of this conversation was erased meanwhile: try again") from None

    def forget(self, erasure: Erasure) -> None:
        """Drop the unstored responses that may hold removed text, or that follow a deleted session."""
        for text, unstored in list(self._unstored.items()):
            is_orphaned = erasure.message is None and unstored.after and self._key(unstored.after) == erasure.key
            if is_orphaned or erasure.is_of_identity or erasure.key in unstored.copied_to:
                del self._unstored[text]

    async def item(self, item_id: str) -> dict[str, Any] | None:
        parts = item_id.split("_")  # kind, response and index
        history = await self.find(chains.PREFIX + parts[1]) if len(parts) > 1 else None
        items = history.path[-1]["response"]["output"] if history else []
        return next((item for item in items if item["id"] == item_id), None)

    def remember(self, response: ResponseId, history: History, messages: Sequence[Message], size: int) -> None:
        earlier = history.unstored
        self._unstored[str(response)] = replace(
            earlier, messages=[*earlier.messages, *messages], size=earlier.size + size
        )
        if len(self._unstored) > MAX_UNSTORED:
            del self._unstored[next(iter(self._unstored))]

    def evict(self, text: object) -> None:
        if isinstance(text, str):
            self._unstored.pop(text, None)

    async def save(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        """The unstored messages of its history become part of this response's input."""
        key, after = self._key(response), history.last_stored
        history.unstored.copied_to.add(key)
        added = [*history.unstored.messages, *messages]
        link = partial(_linked, added, after.reply if after else ROOT, response)
        linked = await self._backend.services.workers.run_if_large(self._owner, added, link)
        with self._backend.sessions.use(key) as session:
            if not await session.amend(partial(chains.add, messages=linked, after=after)):
                raise previous_not_found()

    async def forget_if_unstored(self, response: ResponseId) -> None:
        """Drop the KV that was cached under this response's session, if the response was never stored or has been
        deleted.
        """
        with suppress(StoreUnavailable):
            if not await self.find(str(response)):
                self._backend.services.forget(self._key(response))

    async def delete(self, text: str) -> bool:
        """Delete a response. Once begun, the deletion finishes even if the client disconnects."""
        if not (response := ResponseId.parse(text)) or not await self.find(text):
            return False
        deleting = self._backend.services.tasks.spawn(self._delete(response))
        deleting.add_done_callback(retrieve_exception)
        await asyncio.shield(deleting)
        return True

    async def _delete(self, response: ResponseId) -> None:
        services, key = self._backend.services, self._key(response)
        empty_at: int | None = None  # the log's last `seq`, if the session has nothing else

        async def remove(log: SessionLog) -> Erasure:
            nonlocal empty_at
            if log.running_turn:
                raise Refusal("busy", "a reply is running in this conversation")
            title = chains.default_title(log.transcript)
            if chains.reply_of(log.transcript, response):
                await chains.remove(log, response)
            if chains.default_title(log.transcript) != title:
                await services.store.rename(key, chains.default_title(log.transcript))
            needed = await computed(log, partial(chains.messages_needed_without, log.transcript, response))
            empty_at = None if needed else log.seq
            return Erasure(key, ROOT if response.reply in needed else response.reply)  # no path has the id `ROOT`

        with self._backend.sessions.use(key) as session:
            await session.remove_text(remove)
            is_deleted = empty_at is not None and await session.delete(at=empty_at)
        if is_deleted:  # with the title and the metadata that it may have been given
            await services.finish_erasures(Erasure(key))

    async def _find_stored(self, response: ResponseId) -> History | None:
        with self._backend.sessions.use(self._key(response)) as session:
            log = await session.read(afresh=True)
            if not (log.meta and chains.reply_of(log.transcript, response)):
                return None
            unstored = Unstored(response, today=date.fromtimestamp(log.meta.created))
            path = log.transcript.path(response.reply)
            return History(unstored, path, log.meta.size, session.tokenizer_cache, bool(log.running_turn))

    def _is_affected(self, history: History, erasure: Erasure) -> bool:
        if erasure.is_of_identity or (history.unstored.messages and erasure.key in history.unstored.copied_to):
            return True
        if not (history.last_stored and self._key(history.last_stored) == erasure.key):
            return False
        return erasure.message is None or any(each["id"] == erasure.message for each in history.stored_path)

    def _key(self, response: ResponseId) -> SessionKey:
        return SessionKey(self._owner, response.session)
