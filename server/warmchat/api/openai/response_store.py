"""Finds, stores and deletes one identity's responses. A WebSocket also keeps its unstored responses in memory."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.common.errors import ApiError
from warmchat.protocol.messages import ROOT, Message
from warmchat.serving.input_processor import ConversationCache
from warmchat.sessions import chains
from warmchat.sessions.amendments import size_of
from warmchat.sessions.chains import ResponseId
from warmchat.sessions.log import SessionLog
from warmchat.sessions.session_kv import cache_name
from warmchat.sessions.tasks import retrieve_exception
from warmchat.store.interface import SessionKey, StoreUnavailable

MAX_UNSTORED = 16


@dataclass(frozen=True, slots=True)
class History:
    """The conversation that a response continues."""

    path: list[Message] = field(default_factory=list)
    size: int = 0
    stored: ResponseId | None = None  # the last response, if it is stored
    last_stored: ResponseId | None = None  # the latest response on the path that is stored
    tokenizer_cache: ConversationCache | None = None
    today: date = field(default_factory=date.today)
    is_busy: bool = False  # a turn of the native protocol is running in its session


def previous_not_found() -> ApiError:
    text = "previous_response_id: there is no such response; send the whole input without it"
    return ApiError(400, "previous_response_not_found", text, "previous_response_id")


class ResponseStore:
    def __init__(self, backend: Backend, owner: str) -> None:
        self._backend, self._owner = backend, owner
        self._unstored: dict[str, History] = {}  # oldest first

    def cache_name(self, response: ResponseId) -> str:
        return cache_name(self._key(response))

    async def find(self, text: str) -> History | None:
        if unstored := self._unstored.get(text):
            if unstored.last_stored and not await self.find(str(unstored.last_stored)):
                return None  # it continues a response that has been deleted
            return unstored
        if not (response := ResponseId.parse(text)):
            return None
        with self._backend.sessions.use(self._key(response)) as session:
            log = await session.read()
            if not chains.reply_of(log.transcript, response):
                log = await session.read(afresh=True)
            if not (log.meta and chains.reply_of(log.transcript, response)):
                return None
            today = date.fromtimestamp(log.meta.created)
            path, is_busy = log.transcript.path(response.reply), bool(log.running_turn)
            return History(path, log.meta.size, response, response, session.tokenizer_cache, today, is_busy)

    async def item(self, item_id: str) -> dict[str, Any] | None:
        parts = item_id.split("_")  # kind, response and index
        history = await self.find(chains.PREFIX + parts[1]) if len(parts) > 1 else None
        items = history.path[-1]["response"]["output"] if history else []
        return next((item for item in items if item["id"] == item_id), None)

    def remember(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        size = history.size + size_of(messages)
        self._unstored[str(response)] = replace(
            history, path=[*history.path, *messages], size=size, stored=None, is_busy=False
        )
        if len(self._unstored) > MAX_UNSTORED:
            del self._unstored[next(iter(self._unstored))]

    def evict(self, text: object) -> None:
        if isinstance(text, str):
            self._unstored.pop(text, None)

    async def save(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        """A history that was not stored becomes part of this response's input."""
        if history.stored:
            parent = history.stored.reply
        else:
            parent, messages = ROOT, [*history.path, *messages]
        linked = []
        for original in messages:
            message = original.copy()
            message["parent"], message["turn"] = parent, str(response)
            if message["id"] != response.reply:
                message.pop("response", None)
            linked.append(message)
            parent = message["id"]
        with self._backend.sessions.use(self._key(response)) as session:
            if not await session.amend(partial(chains.add, messages=linked, after=history.stored)):
                raise previous_not_found()

    async def forget_if_unstored(self, response: ResponseId) -> None:
        """Drop the KV that was cached under this response's session, if the response was never stored or has been
        deleted.
        """
        with suppress(StoreUnavailable):
            if not await self.find(str(response)):
                await self._backend.services.forget(self._key(response))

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

        async def remove(log: SessionLog) -> int | None:
            """Returns the log's last sequence number if the session is now empty, and otherwise None."""
            title = chains.default_title(log.transcript)
            if chains.reply_of(log.transcript, response):
                await chains.remove(log, response)
            if chains.default_title(log.transcript) != title:
                await services.store.rename(key, chains.default_title(log.transcript))
            return None if chains.messages_needed_without(log.transcript, response) else log.seq

        with self._backend.sessions.use(key) as session:
            end = await session.amend(remove)
            if end is None or not await session.delete(at=end):
                await session.forget_everywhere()

    def _key(self, response: ResponseId) -> SessionKey:
        return SessionKey(self._owner, response.session)
