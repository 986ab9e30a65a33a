"""The caller's stored sessions, over HTTP."""

from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import urlsplit

import httpx

from warmchat.client.errors import ChatError
from warmchat.client.link import TokenSource, socket_address
from warmchat.hosts import is_loopback
from warmchat.protocol.codecs import JSON, cleaned, whole_characters
from warmchat.protocol.errors import Refusal
from warmchat.protocol.events import SessionPage, SessionSummary, StoredSession
from warmchat.protocol.frames import ID_RULE, is_id
from warmchat.protocol.messages import Message

TIMEOUT_SECONDS = 60
DEEPEST = 200


def _path(session: str, message: str | None = None) -> str:
    for field, value in (("session", session), ("message", "m" if message is None else message)):
        if not is_id(value):
            raise ChatError("invalid", f"a {field} id is {ID_RULE}", field=field)
    return f"/{session}" if message is None else f"/{session}/messages/{message}"


class Sessions:
    """Each method raises `ChatError`. It holds no connection, so it needs no closing."""

    def __init__(self, url: str = "ws://127.0.0.1:8000", *, token: TokenSource = None) -> None:
        self._address, self._token = f"http{socket_address(url).removeprefix('ws')}/v1/sessions", token

    async def list(self, *, q: str = "", limit: int = 50, after: str | None = None) -> SessionPage:
        """One page, most recently used first. Pass its `next` as `after` for the following one."""
        query = {"q": whole_characters(q), "limit": str(limit), "after": after or ""}
        return cast(SessionPage, await self._request("GET", "", query=query))

    async def get(self, session: str) -> StoredSession:
        return cast(StoredSession, await self._request("GET", _path(session)))

    async def rename(self, session: str, title: str) -> SessionSummary:
        return cast(SessionSummary, await self._request("PATCH", _path(session), {"title": title}))

    async def set_metadata(self, session: str, metadata: Mapping[str, Any]) -> SessionSummary:
        return cast(SessionSummary, await self._request("PATCH", _path(session), {"metadata": dict(metadata)}))

    async def delete(self, session: str) -> None:
        await self._request("DELETE", _path(session))

    async def fork(self, session: str, *, id: str | None = None, at: str | None = None) -> SessionSummary:
        """Make a new session from the path to the message `at`, by default the head."""
        return cast(SessionSummary, await self._request("POST", f"{_path(session)}/fork", {"id": id, "at": at}))

    async def update_message(
        self, session: str, message: str, *, metadata: Mapping[str, Any] | None = None, summary: str | None = None
    ) -> Message:
        """An empty value removes the field."""
        body = {"metadata": None if metadata is None else dict(metadata), "summary": summary}
        return cast(Message, await self._request("PATCH", _path(session, message), body))

    async def erase(self, session: str, message: str) -> None:
        await self._request("DELETE", _path(session, message))

    async def _request(
        self, method: str, path: str, body: dict[str, Any] | None = None, query: dict[str, str] | None = None
    ) -> Any:
        token = await self._token() if callable(self._token) else self._token
        if token and not (token.isascii() and token.isprintable()):
            raise ChatError("unauthorized", "a token is printable ASCII")
        try:
            content = None if body is None else JSON.encode(cleaned(body, DEEPEST))
        except (TypeError, ValueError, Refusal) as error:
            raise ChatError("invalid", f"cannot send this: {error}") from None
        address, headers = urlsplit(self._address), {"Authorization": f"Bearer {token}"} if token else {}
        verifies = address.scheme == "https"  # loading the certificates takes longer than most requests
        uses_proxy = not is_loopback(address.hostname or "")
        try:
            async with httpx.AsyncClient(verify=verifies, trust_env=uses_proxy, timeout=TIMEOUT_SECONDS) as http:
                response = await http.request(
                    method, self._address + path, content=content, params=query, headers=headers
                )
            answer = response.json() if response.content else None
        except (httpx.HTTPError, ValueError) as error:
            raise ChatError("unreachable", f"cannot reach a warmchat server at {self._address}: {error}") from None
        if response.is_success:
            return answer
        if isinstance(answer, dict) and "code" in answer:
            raise ChatError(answer["code"], answer["message"], field=answer.get("field"))
        raise ChatError("unreachable", f"{self._address} answered {response.status_code}")
