"""The HTTP routes that fork a session, and that change or erase one of its messages."""

import secrets
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from warmchat.api.access import binding_of
from warmchat.api.backend import Backend
from warmchat.api.http import error_response
from warmchat.api.native.download import Download
from warmchat.api.native.guard import NotFound, guarded, read_body, session_key, summary_fields
from warmchat.api.pieces import in_pieces
from warmchat.protocol.codecs import JSON
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import Id
from warmchat.protocol.messages import Message, is_running
from warmchat.protocol.metadata import Metadata
from warmchat.protocol.model import Model
from warmchat.sessions.amendments import annotate, fork_of, start_fork
from warmchat.sessions.log import SessionLog
from warmchat.store.interface import SessionKey
from warmchat.workers import is_large

LONGEST_SUMMARY = 32_000
MAX_CHANGE_BYTES = 256 << 10


class Fork(Model):
    id: Id = Field(default_factory=lambda: secrets.token_hex(12))
    at: Id | None = None


class MessageChange(Model):
    metadata: Metadata | None = None
    summary: Annotated[str, Field(max_length=LONGEST_SUMMARY)] | None = None


def _message(log: SessionLog, name: str) -> Message:
    if name not in log.transcript.messages:
        raise NotFound("message" if log.meta else "session")
    return log.transcript.messages[name]


@guarded
async def fork_session(request: Request, backend: Backend, owner: str) -> Response:
    key, fork, services = session_key(request, owner), await read_body(request, Fork), backend.services
    async with services.quota.downloads.of(owner):
        with backend.sessions.use(key) as source:
            log = await source.read(afresh=True)
            meta, end = log.meta, _message(log, fork.at or log.transcript.head)
            assert meta
            if is_running(end):
                raise Refusal("busy", "that reply is still running: wait for it, or give an earlier message as `at`")
            path, size = await services.workers.run(owner, partial(fork_of, log.transcript, end["id"]))
        target = SessionKey(owner, fork.id)
        with backend.sessions.use(target) as session:
            is_new = await session.amend(partial(start_fork, source=meta, path=path, size=size))
    if not is_new:
        return error_response(backend, 409, "exists", "id: there is a session with this id already", field="id")
    if (original := await services.store.summary(key)) and original.metadata:
        await services.store.set_metadata(target, original.metadata)
    if not (summary := await services.store.summary(target)):
        raise NotFound
    return JSONResponse(summary_fields(summary), 201)


@guarded
async def one_message(request: Request, backend: Backend, owner: str) -> Response:
    key, name = session_key(request, owner), request.path_params["message"]
    change = await read_body(request, MessageChange, MAX_CHANGE_BYTES) if request.method == "PATCH" else None
    if change and not change.given():
        raise Refusal("invalid", "expected metadata or summary")
    if (binding := binding_of(request)) and change and change.summary is not None:
        raise Refusal("forbidden", "summary: this token cannot write one", field="summary")

    async def apply(log: SessionLog) -> Message:
        assert change
        _message(log, name)
        await annotate(log, name, change.metadata, change.summary, backend.settings.max_session)
        message = log.transcript.messages[name]
        return binding.shown_message(message) if binding else message

    with backend.sessions.use(key) as session:
        _message(await session.read(afresh=True), name)
        if change:
            message = await session.amend(apply)
            if is_large(message):
                return Download(in_pieces(dict(message), JSON, backend.services.workers, owner), AsyncExitStack())
            return JSONResponse(message)
        await session.erase(name)
    return Response(status_code=204)
