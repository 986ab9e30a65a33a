"""The servers under test, timed the same way: at the client, from sending to each piece of text."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import httpx

from warmchat.client import Chat, connect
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
    proposed_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def joined(cls, replies: list["Timed"]) -> "Timed":
        """As one reply, with no time between them and without their first tokens."""
        timed = [reply for reply in replies if reply.decode_rate()]
        if len(replies) == 1 or not timed:
            return replies[0]
        total = cls(0, [0, sum(reply.arrivals[-1] - reply.arrivals[0] for reply in timed)])
        total.completion_tokens = 1 + sum(reply.completion_tokens - 1 for reply in timed)
        total.proposed_tokens = sum(reply.proposed_tokens for reply in timed)
        total.accepted_tokens = sum(reply.accepted_tokens for reply in timed)
        return total

    def first_token_ms(self) -> float:
        if not self.arrivals:
            raise BenchError("a reply had no text")
        return (self.arrivals[0] - self.sent) * 1000

    def decode_rate(self) -> float | None:
        """Tokens a second after the first, or None if the reply was too short to tell."""
        if len(self.arrivals) < 2:
            return None
        return (self.completion_tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


class Conversation(Protocol):
    reads_ahead: bool

    async def say(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> Timed: ...

    def prepare(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> None: ...

    def go_back(self, exchanges: int) -> None:
        """The next `say` replaces this many exchanges, which must leave at least one."""

    async def leave(self) -> None:
        """Disconnect. The next `say` connects again, and its time includes that."""


class Target(Protocol):
    name: str

    def conversation(self, system: str | None = None) -> AbstractAsyncContextManager[Conversation]: ...


def _native_options(max_tokens: int, speculate: bool, temperature: float, seed: int) -> dict[str, Any]:
    return {
        "temperature": temperature,
        "seed": seed,
        "max_tokens": max_tokens,
        "draft_tokens": None if speculate else 0,
    }


class NativeConversation:
    reads_ahead = True

    def __init__(self, url: str, token: str | None, system: str | None) -> None:
        self.session, self._url, self._token = secrets.token_hex(8), url, token
        self._preamble = [{"role": "system", "content": system}] if system else []
        self._socket = AsyncExitStack()
        self._chat: Chat | None = None
        self._replies: list[str] = []  # their ids

    def go_back(self, exchanges: int) -> None:
        del self._replies[-exchanges:]

    async def open(self) -> Chat:
        self._chat = self._chat or await self._socket.enter_async_context(
            connect(self._url, self.session, token=self._token)
        )
        return self._chat

    async def leave(self) -> None:
        self._chat = None
        await self._socket.aclose()

    def prepare(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> None:
        if self._chat:
            self._chat.prepare(text, options=_native_options(max_tokens, speculate, temperature, seed))

    async def say(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> Timed:
        options = _native_options(max_tokens, speculate, temperature, seed)
        messages, self._preamble = [*self._preamble, {"role": "user", "content": text}], []
        timed = Timed()
        parent = self._replies[-1] if self._replies else None
        reply = await (await self.open()).send(messages=messages, parent=parent, options=options)
        async for _ in reply.with_reasoning():
            timed.arrivals.append(time.perf_counter())
        message = await reply.result()
        if "error" in message:
            raise BenchError(f"a reply failed: {message['error']}")
        self._replies.append(message["id"])
        return replace(timed, **message["usage"])


class Native:
    name = "warmchat"

    def __init__(self, url: str, token: str | None, http: httpx.AsyncClient) -> None:
        self._url, self._token, self._http = socket_address(url), token, http
        self.base = f"http{self._url.removeprefix('ws')}"
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    async def describe(self) -> dict[str, Any]:
        async with connect(self._url, token=self._token) as chat:
            return {"model": chat.model, **(await self._http.get(f"{self.base}/ready")).json()}

    async def count_tokens(self, text: str) -> int:
        try:
            response = await self._http.post(f"{self.base}/v1/tokenize", json={"prompt": text}, headers=self.headers)
            return int(response.raise_for_status().json()["count"])
        except httpx.HTTPError as error:
            raise BenchError(f"the server at {self.base} failed to count tokens: {error}") from error

    @asynccontextmanager
    async def conversation(self, system: str | None = None) -> AsyncIterator[Conversation]:
        chat = NativeConversation(self._url, self._token, system)
        await chat.open()
        try:
            yield chat
        finally:
            await chat.leave()
        await self._http.delete(f"{self.base}/v1/sessions/{chat.session}", headers=self.headers)


def _same_place(url: str, other: str) -> bool:
    return len({each.lower().replace("//localhost", "//127.0.0.1") for each in (url, other)}) == 1


class Peer:
    """An OpenAI-compatible server, which is sent the whole history each turn."""

    def __init__(self, url: str, model: str, http: httpx.AsyncClient, ours: Native, name: str | None = None) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        self.name = name or self._url
        self._model, self._http = model, http
        self.is_ours = _same_place(self._url, ours.base)  # the server under test, through its other API
        self._headers = ours.headers if self.is_ours else {}

    @asynccontextmanager
    async def conversation(self, system: str | None = None) -> AsyncIterator[Conversation]:
        yield PeerConversation(self, system)

    async def continue_text(self, prompt: str, tokens: int, timed: Timed) -> None:
        """Have it write exactly this many tokens, with no chat template and no speculation of ours."""
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        await self.stream("completions", request | ({"draft_tokens": 0} if self.is_ours else {}), timed)
        timed.arrivals = timed.arrivals or [time.perf_counter()]  # a short reply may be all control tokens

    async def stream(self, route: str, request: dict[str, Any], timed: Timed) -> str:
        """Return the answer. Its times and its usage go into `timed` as they come."""
        body = {"model": self._model, **request, "stream": True, "stream_options": {"include_usage": True}}
        try:
            async with self._http.stream("POST", f"{self._url}/v1/{route}", json=body, headers=self._headers) as reply:
                return await _read_events(reply, timed)
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            who = "the server" if self.is_ours else "the peer"
            raise BenchError(f"{who} at {self._url} failed: {str(error) or type(error).__name__}") from error


async def _read_events(response: httpx.Response, timed: Timed) -> str:
    if response.is_error:
        raise ValueError(f"{response.status_code} {(await response.aread())[:200].decode(errors='replace')}")
    answer = ""
    async for line in response.aiter_lines():
        if not line.startswith("data:") or line.endswith("[DONE]"):
            continue
        chunk = json.loads(line.removeprefix("data:"))
        if "error" in chunk:
            raise ValueError(chunk["error"])
        choice = chunk["choices"][0] if chunk.get("choices") else {}
        delta = choice.get("delta") or {"content": choice.get("text")}
        if any(delta.get(part) for part in ("content", "reasoning_content", "reasoning")):
            timed.arrivals.append(time.perf_counter())
            answer += delta.get("content") or ""
        if usage := chunk.get("usage"):
            timed.prompt_tokens, timed.completion_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            timed.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    if not timed.completion_tokens:
        raise ValueError("its stream gave no usage")
    return answer


class PeerConversation:
    reads_ahead = False

    def __init__(self, peer: Peer, system: str | None) -> None:
        self._peer = peer
        self._messages = [{"role": "system", "content": system}] if system else []

    async def leave(self) -> None:
        pass

    def go_back(self, exchanges: int) -> None:
        del self._messages[-2 * exchanges :]

    def prepare(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> None:
        pass

    async def say(
        self, text: str, max_tokens: int, *, speculate: bool = False, temperature: float = 0, seed: int = 0
    ) -> Timed:
        self._messages.append({"role": "user", "content": text})
        options = {"temperature": temperature, "seed": seed, "max_tokens": max_tokens}
        if self._peer.is_ours and not speculate:
            options["draft_tokens"] = 0
        timed = Timed()
        answer = await self._peer.stream("chat/completions", {"messages": self._messages, **options}, timed)
        self._messages.append({"role": "assistant", "content": answer})
        return timed
