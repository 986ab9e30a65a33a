"""What the session routes share: access checks, bodies and error responses."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from warmchat.api.access import binding_of, caller_of
from warmchat.api.auth import BadToken, bearer_token
from warmchat.api.backend import Backend, backend_of
from warmchat.api.http import PRIVATE, STALLED_SECONDS, error_response
from warmchat.api.jwks import KeysUnavailable
from warmchat.protocol.codecs import JSON, cleaned
from warmchat.protocol.errors import Refusal
from warmchat.protocol.frames import ID_RULE, is_id
from warmchat.protocol.model import Model
from warmchat.store.interface import SessionDamaged, SessionKey, StoreUnavailable, Summary

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 16384

Endpoint = Callable[[Request], Awaitable[Response]]
Body = TypeVar("Body", bound=Model)


class NotFound(Exception):
    def __init__(self, what: str = "session") -> None:
        super().__init__(f"there is no such {what}")


def guarded(handler: Callable[[Request, Backend, str], Awaitable[Response]]) -> Endpoint:
    """Check a request's origin and token, and turn exceptions into error responses."""

    async def respond(request: Request) -> Response:
        backend = backend_of(request)
        if foreign := backend.origins.refusal(request.headers):
            return error_response(backend, 403, "forbidden", foreign.message)
        try:
            owner = (await caller_of(request, bearer_token(request))).name
            await _check_own_chat(request, backend, owner)
            return await handler(request, backend, owner)
        except KeysUnavailable as error:
            return error_response(backend, 503, "keys_unavailable", str(error))
        except BadToken as error:
            return error_response(backend, 401, "unauthorized", str(error))
        except NotFound as error:
            return error_response(backend, 404, "not_found", str(error))
        except Refusal as refusal:
            status = {"busy": 409, "forbidden": 403}.get(refusal.code, 400)
            return error_response(backend, status, refusal.code, str(refusal), **refusal.details)
        except ClientDisconnect:
            return error_response(backend, 400, "bad_frame", "the request was cut short")
        except SessionDamaged as error:
            return error_response(backend, 409, "session_damaged", str(error))
        except StoreUnavailable as error:
            log.warning("A request was refused: %s", error)
            return error_response(backend, 503, "store_unavailable", "the session store is unavailable: try again")

    @functools.wraps(handler)
    async def endpoint(request: Request) -> Response:
        response = await respond(request)
        response.headers.update(PRIVATE)
        return response

    return endpoint


async def _check_own_chat(request: Request, backend: Backend, owner: str) -> None:
    """To a bound client, its identity's other sessions do not exist."""
    if (binding := binding_of(request)) and "id" in request.path_params:
        summary = await backend.services.store.summary(session_key(request, owner))
        if summary and summary.assistant != binding.name:
            raise NotFound


def session_key(request: Request, owner: str) -> SessionKey:
    if not is_id(request.path_params["id"]):
        raise Refusal("invalid", f"a session id is {ID_RULE}", field="id")
    return SessionKey(owner, request.path_params["id"])


async def read_body(request: Request, kind: type[Body], max_bytes: int = MAX_BODY_BYTES) -> Body:
    body = b""
    async for piece in request.stream():
        if len(body := body + piece) > max_bytes:
            raise Refusal("invalid", f"the body is over {max_bytes} bytes")
    fields = JSON.decode(body.decode("utf-8-sig", "replace"))
    return kind.parse(cleaned(fields, backend_of(request).settings.max_nesting))


async def read_large_body(request: Request, max_bytes: int, flag: str) -> bytearray:
    """`flag` names what sets `max_bytes`. A client that stalls counts as gone."""
    body, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), STALLED_SECONDS):
            body += piece
            if len(body) > max_bytes:
                raise Refusal("invalid", f"the body is over {max_bytes} bytes ({flag})")
    except TimeoutError:
        raise ClientDisconnect from None
    return body


def summary_fields(summary: Summary) -> dict[str, Any]:
    fields = {"id": summary.id, "title": summary.title, "created": summary.created, "updated": summary.updated}
    return fields | ({"metadata": summary.metadata} if summary.metadata else {})
