"""Where one caller's responses are kept: in sessions, and on a WebSocket also in its own memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any

from warmchat.api.backend import Backend
from warmchat.api.openai.errors import ApiError
from warmchat.generation.encoder import Memo
from warmchat.protocol.messages import ROOT, Message
from warmchat.sessions import chains
from warmchat.sessions.chains import ResponseId
from warmchat.sessions.log import SessionLog
from warmchat.sessions.services import cache_name
from warmchat.store.interface import SessionKey

MOST_UNSTORED = 16


@dataclass(frozen=True, slots=True)
class History:
    """What a response goes on from."""

    path: list[Message] = field(default_factory=list)
    size: int = 0
    stored: ResponseId | None = None  # the response at its end, if that is in a session
    memo: Memo | None = None
    today: date = field(default_factory=date.today)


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
        if text in self._unstored or not (response := ResponseId.parse(text)):
            return self._unstored.get(text)
        with self._backend.sessions.use(self._key(response)) as session:
            log = await session.read()
            if not chains.reply_of(log.transcript, response):
                log = await session.read(afresh=True)
            if not (log.meta and chains.reply_of(log.transcript, response)):
                return None
            today = date.fromtimestamp(log.meta.created)
            return History(log.transcript.path(response.reply), log.meta.size, response, session.memo, today)

    async def item(self, item_id: str) -> dict[str, Any] | None:
        history = await self.find(chains.PREFIX + [*item_id.split("_"), ""][1])
        items = history.path[-1]["response"]["output"] if history else []
        return next((item for item in items if item["id"] == item_id), None)

    def remember(self, response: ResponseId, history: History, messages: Sequence[Message]) -> None:
        size = history.size + chains.size_of(messages)
        self._unstored[str(response)] = History([*history.path, *messages], size, None, history.memo, history.today)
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
        model = self._backend.services.generator.model.name
        with self._backend.sessions.use(self._key(response)) as session:
            if await session.amend(partial(chains.add, messages=linked, after=history.stored, model=model)):
                return
        await self._backend.services.forget(self._key(response))  # this response has put the deleted one's KV back
        raise previous_not_found()

    async def delete(self, text: str) -> bool:
        if not (response := ResponseId.parse(text)) or not await self.find(text):
            return False

        async def remove(log: SessionLog) -> bool:
            """Say whether anything is left."""
            if chains.reply_of(log.transcript, response):
                await chains.remove(log, response)
            return bool(chains.needed_without(log.transcript, response))

        with self._backend.sessions.use(key := self._key(response)) as session:
            if await session.amend(remove):
                session.memo.clear()
                await self._backend.services.forget(key)
                await self._backend.services.store.ask_to_forget(key)
            else:
                await session.delete()
        return True

    def _key(self, response: ResponseId) -> SessionKey:
        return SessionKey(self._owner, response.session)
