"""The servers under test, timed the same way: at the client, from sending to each piece of text."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import httpx

from warmchat.client import connect
from warmchat.client.link import socket_address


class BenchError(Exception):
    pass


@dataclass(slots=True)
class Timed:
    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    completion_tokens: int = 0

    def first_token_ms(self) -> float:
        if not self.arrivals:
            raise BenchError("a reply had no text")
        return (self.arrivals[0] - self.sent) * 1000

    def decode_rate(self) -> float | None:
        """Tokens a second after the first, or None if the reply was too short to tell."""
        if len(self.arrivals) < 2:
            return None
        return (self.completion_tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


Say = Callable[[str, int], Awaitable[Timed]]  # a user message and a token limit


class Target(Protocol):
    name: str

    def conversation(self) -> AbstractAsyncContextManager[Say]: ...


class Native:
    name = "warmchat"

    def __init__(self, url: str, token: str | None, http: httpx.AsyncClient) -> None:
        self._url, self._token, self._http = socket_address(url), token, http
        self._base = f"http{self._url.removeprefix('ws')}"

    async def describe(self) -> dict[str, Any]:
        async with connect(self._url, token=self._token) as chat:
            return {"model": chat.model, **(await self._http.get(f"{self._base}/ready")).json()}

    @asynccontextmanager
    async def conversation(self) -> AsyncIterator[Say]:
        async with connect(self._url, token=self._token) as chat:

            async def say(text: str, max_tokens: int) -> Timed:
                timed = Timed()
                reply = await chat.send(text, options={"temperature": 0, "max_tokens": max_tokens})
                async for _ in reply:
                    timed.arrivals.append(time.perf_counter())
                message = await reply.result()
                if "error" in message:
                    raise BenchError(f"a reply failed: {message['error']}")
                usage = message["usage"]
                timed.prompt_tokens, timed.cached_tokens = usage["prompt_tokens"], usage["cached_tokens"]
                timed.completion_tokens = usage["completion_tokens"]
                return timed

            yield say
        headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}
        await self._http.delete(f"{self._base}/v1/sessions/{chat.session}", headers=headers)


class Peer:
    """An OpenAI-compatible server, which is sent the whole history each turn."""

    def __init__(self, url: str, model: str, http: httpx.AsyncClient) -> None:
        self.name = url.rstrip("/").removesuffix("/v1")
        self._model, self._http = model, http

    @asynccontextmanager
    async def conversation(self) -> AsyncIterator[Say]:
        messages: list[dict[str, str]] = []

        async def say(text: str, max_tokens: int) -> Timed:
            messages.append({"role": "user", "content": text})
            try:
                timed, answer = await self._complete(messages, max_tokens)
            except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
                raise BenchError(f"the peer at {self.name} failed: {error or type(error).__name__}") from error
            messages.append({"role": "assistant", "content": answer})
            return timed

        yield say

    async def _complete(self, messages: list[dict[str, str]], max_tokens: int) -> tuple[Timed, str]:
        request = {"model": self._model, "messages": messages, "temperature": 0, "max_tokens": max_tokens}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        timed, answer = Timed(), ""
        async with self._http.stream("POST", f"{self.name}/v1/chat/completions", json=request) as response:
            if response.is_error:
                raise ValueError(f"{response.status_code} {(await response.aread())[:200].decode(errors='replace')}")
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                chunk = json.loads(line.removeprefix("data:"))
                if "error" in chunk:
                    raise ValueError(chunk["error"])
                delta = chunk["choices"][0]["delta"] if chunk.get("choices") else {}
                if any(delta.get(part) for part in ("content", "reasoning_content", "reasoning")):
                    timed.arrivals.append(time.perf_counter())
                    answer += delta.get("content") or ""
                if usage := chunk.get("usage"):
                    timed.prompt_tokens, timed.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
                    timed.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if not timed.completion_tokens:
            raise ValueError("its stream gave no usage")
        return timed, answer
