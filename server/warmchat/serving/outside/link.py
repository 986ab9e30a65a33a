"""HTTP to one engine, with its failures sorted by what can be done about them."""

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

import httpx

KEY_VARIABLE = "WARMCHAT_ENGINE_KEY"
QUESTION_SECONDS = 10  # for a request that computes nothing
KEEP_ALIVE_SECONDS = 3  # less than the engines keep an idle connection for
BUSY = (429, 502, 503, 504)


class Unavailable(Exception):
    """The engine is down, starting or full. The same request may succeed later."""


class Broken(Unavailable):
    """The connection failed, perhaps in the middle of a reply."""


class Failed(Exception):
    """The engine answered with an error. Its own words are left out, as they may quote the prompt."""

    def __init__(self, status: int | None) -> None:
        super().__init__(f"the engine answered with {f'the status {status}' if status else 'an error'}")
        self.status = status

    @property
    def is_refusal(self) -> bool:
        return self.status is not None and self.status < 500


@contextmanager
def _transport_errors() -> Iterator[None]:
    try:
        yield
    except httpx.RequestError as error:
        raise Broken(f"it does not answer ({type(error).__name__})") from None


def _check(status: Any) -> None:
    if status in BUSY:
        raise Unavailable(f"it is starting or busy (status {status})")
    if status != 200:
        raise Failed(status if isinstance(status, int) else None)


def _parsed(data: bytes) -> dict[str, Any]:
    """An error may also come as the body of a good response, or as an event."""
    try:
        parsed = json.loads(data.decode(errors="replace"))
    except ValueError:
        raise Failed(None) from None
    if not isinstance(parsed, dict):
        raise Failed(None)
    if error := parsed.get("error"):
        _check(error.get("code") if isinstance(error, dict) else None)
    return parsed


class Link:
    def __init__(self, url: str, key: str | None) -> None:
        self.url = url
        self._http = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(None, connect=QUESTION_SECONDS),
            limits=httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE_SECONDS),
            trust_env=False,  # users' text goes to no proxy that the environment happens to name
        )

    async def get(self, path: str) -> dict[str, Any]:
        with _transport_errors():
            response = await self._http.get(path, timeout=QUESTION_SECONDS)
        _check(response.status_code)
        return _parsed(response.content)

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        with _transport_errors():
            response = await self._http.post(path, json=body)
        _check(response.status_code)
        return _parsed(response.content)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[dict[str, Any]]:
        """Closing it closes the connection, which is how every engine is told to stop."""
        with _transport_errors():
            async with self._http.stream("POST", path, json=body) as response:
                _check(response.status_code)
                rest = b""
                # Not `aiter_lines`, which also splits at characters that JSON leaves unescaped, such as U+2028.
                async for received in response.aiter_bytes():
                    *lines, rest = (rest + received).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            yield _parsed(line.removeprefix(b"data: "))

    async def close(self) -> None:
        await self._http.aclose()
