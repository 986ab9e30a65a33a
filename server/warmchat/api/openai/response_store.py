"""Where one caller's responses are kept: in sessions, and on a WebSocket also in its own memory."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.openai.errors import ApiError
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.messages import ROOT, Message
from warmchat.sessions import chains
from warmchat.sessions.chains import ResponseId
from warmchat.sessions.log import SessionLog
from warmchat.sessions.session_kv import cache_name
from warmchat.sessions.tasks import retrieve_exception
from warmchat.store.interface import SessionKey, StoreUnavailable

MOST_UNSTORED = 16


@dataclass(frozen=True, slots=True)
class History:
    """What a response goes on from."""

    path: list[Message] = field(default_factory=list)
    size: int = 0
    stored: ResponseId | None = None  # the response at its end, if that is in a session
    anchor: ResponseId | None = None  # the last one on its path that is
    tokenizer_cache: TokenizerCache | None = None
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
            return unstored if not unstored.anchor or await self.find(str(unstored.anchor)) else None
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
        history = await self.find(chains.PREFIX + [*item_id.split("_"), ""][1])
        items = history.path[-1]["response"]["output"] if history else []
        return next((item for item in items if item["id"] == item_id), None)

    def remember(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        size = history.size + chains.size_of(messages)
        self._unstored[str(response)] = replace(
            history, path=[*history.path, *messages], size=size, stored=None, is_busy=False
        )
        if len(self._unstored) > MOST_UNSTORED:
            del self._unstored[next(iter(self._unstored))]

    def evict(self, text: object) -> None:
        if isinstance(text, str):
            self._unstored.pop(text, None)

    async def store(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        """A history that was not stored becomes part of this response's input."""
        parent, linked = history.stored.reply if history.stored else ROOT, []
        for message in [*(() if history.stored else history.path), *messages]:
            linked.append(own := message.copy())
            own["parent"], own["turn"], parent = parent, str(response), own["id"]
            if own["id"] != response.reply:
                own.pop("response", None)
        model = self._backend.model.name
        with self._backend.sessions.use(self._key(response)) as session:
            if not await session.amend(partial(chains.add, messages=linked, after=history.stored, model=model)):
                raise previous_not_found()

    async def tidy(self, response: ResponseId) -> None:
        """KV was made under this response's session. Drop it if the response was never stored, or is gone."""
        with suppress(StoreUnavailable):
            if not await self.find(str(response)):
                await self._backend.services.forget(self._key(response))

    async def delete(self, text: str) -> bool:
        """Once begun, it is finished even if the client hangs up."""
        if not (response := ResponseId.parse(text)) or not await self.find(text):
            return False
        deleting = self._backend.services.tasks.spawn(self._delete(response))
        deleting.add_done_callback(retrieve_exception)
        await asyncio.shield(deleting)
        return True

    async def _delete(self, response: ResponseId) -> None:
        services, key = self._backend.services, self._key(response)

        async def remove(log: SessionLog) -> int | None:
            """Gives the log's end, if nothing is left."""
            title = chains.own_title(log.transcript)
            if chains.reply_of(log.transcript, response):
                await chains.remove(log, response)
            if chains.own_title(log.transcript) != title:
                await services.store.rename(key, chains.own_title(log.transcript))
            return None if chains.needed_without(log.transcript, response) else log.seq

        with self._backend.sessions.use(key) as session:
            end = await session.amend(remove)
            if end is None or not await session.delete(at=end):
                session.tokenizer_cache.clear()
                await services.forget(key)
                await services.store.ask_to_forget(key)

    def _key(self, response: ResponseId) -> SessionKey:
        return SessionKey(self._owner, response.session)
