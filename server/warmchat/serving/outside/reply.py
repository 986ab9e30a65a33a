"""Runs one `EngineRequest` on outside engines, in as many calls as it takes.

The tokens that its listener has been given are the truth. Whatever happens to a call, the next goes on after them.
"""

import asyncio
import struct
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import replace

import xxhash

from warmchat.constraints.logits_processor import OptionsProcessor
from warmchat.engine.sequence import Counts, EngineRequest
from warmchat.engine.stopping import Reason
from warmchat.protocol.options import Options
from warmchat.sampling.params import Choice
from warmchat.serving.outside.dialect import Call, Dialect, Piece
from warmchat.serving.outside.link import Broken, Failed, Unavailable
from warmchat.serving.outside.pool import EnginePool
from warmchat.serving.outside.server import RETRY_SECONDS
from warmchat.serving.outside.slots import Conversation, Slot, as_tokens
from warmchat.serving.outside.steering import Steering

MOST_FAILURES = 3  # in a row and without a token between them, as the request itself may be what breaks engines
USAGE_SECONDS = 0.5  # to wait for the counts that follow a reply's last token


class GaveUp(Exception):
    """The message is for the client."""


class OutsideReply:
    def __init__(self, request: EngineRequest, pool: EnginePool, on_news: Callable[[], None]) -> None:
        """`on_news` is called whenever the listener has been told something."""
        self.request, self._pool, self._on_news = request, pool, on_news
        self.counts, self.is_running = Counts(), False
        self.room = asyncio.Event()  # set it when the listener may have room again
        processor = request.logits_processor
        assert isinstance(processor, OptionsProcessor | None)
        self._penalties = processor.options if processor else Options()
        self._steering = Steering(processor, request.criterion.end_tokens)
        self._reply, self._calls = list(request.replay), 0
        self._is_prefilled = False  # by one of its calls, after which an engine's count of cached tokens says nothing
        self._failures, self._progress_at = 0, time.monotonic()

    async def run(self) -> Reason:
        """Raises `GaveUp` and `NoChoice`."""
        while True:
            try:
                return await self._run_on_one_engine()
            except (Unavailable, Failed) as error:
                self._count_failure(error)
                if not (isinstance(error, Broken) and self._failures == 1):  # then another engine is tried at once
                    self._say_queued()
                    await asyncio.sleep(RETRY_SECONDS)

    def _count_failure(self, error: Unavailable | Failed) -> None:
        self._failures += isinstance(error, Broken | Failed)
        if isinstance(error, Failed) and (error.is_refusal or self._failures >= MOST_FAILURES):
            raise GaveUp(f"{error}; its own log has the cause")
        if self._failures >= MOST_FAILURES:
            raise GaveUp(f"the engine broke off this reply {MOST_FAILURES} times in a row")
        if isinstance(error, Broken):
            self._progress_at = time.monotonic()
        elif isinstance(error, Unavailable) and time.monotonic() > self._progress_at + self._pool.patience:
            raise GaveUp(f"no engine was available for {self._pool.patience:g} s: {error}")

    def _say_queued(self) -> None:
        self.request.listener.on_queued()
        self._on_news()

    async def _run_on_one_engine(self) -> Reason:
        request = self.request
        conversation = Conversation(request.owner, request.session, as_tokens(request.prompt + self._reply))
        async with self._pool.choose(conversation).seat(conversation, self._say_queued) as (dialect, slot):
            self.is_running = True
            try:
                while not (reason := await self._advance(dialect, slot)):
                    pass
                return reason
            finally:
                self.is_running = False
                if slot.salt == request.owner:
                    slot.tokens = as_tokens(request.prompt + self._reply)

    async def _advance(self, dialect: Dialect, slot: Slot) -> Reason | None:
        if forced := self._steering.forced(self._reply):
            score = None if self.request.sampling.logprobs is None else 0.0
            for token in forced:
                if not self._steering.accepts(self._reply, token):
                    break
                if reason := await self._emit(Choice(token, score)):
                    return reason
            else:
                return None
        call = self._next_call()
        try:
            async with aclosing(dialect.stream(call, slot)) as pieces:
                return await self._read(pieces, len(call.tokens))
        except Failed:
            if call.schema is None:
                raise
            self._steering.may_send_schema = False  # it has a keyword that the engine lacks
            return None

    async def _read(self, pieces: AsyncIterator[Piece], length: int) -> Reason | None:
        is_first, has_tokens = not self._is_prefilled, False
        async for piece in pieces:
            if is_first:
                self._note_prefill(piece, length)
            for choice in piece.choices:
                self._is_prefilled = has_tokens = True
                if not self.request.criterion.max_tokens:
                    reason: Reason | None = "stop"
                elif self._steering.accepts(self._reply, choice.token):
                    reason = await self._emit(choice)
                else:
                    return None
                if reason:
                    if is_first and self.counts.cached is None:
                        await self._wait_for_usage(pieces, length)
                    return reason
        if not has_tokens:
            raise Failed(None)
        return None

    async def _wait_for_usage(self, pieces: AsyncIterator[Piece], length: int) -> None:
        """vLLM counts only at its own end of a reply, which is not ours after a stop string."""
        with suppress(TimeoutError, Unavailable, Failed):
            async with asyncio.timeout(USAGE_SECONDS):
                async for piece in pieces:
                    if piece.choices:
                        return
                    self._note_prefill(piece, length)

    def _note_prefill(self, piece: Piece, length: int) -> None:
        if piece.cached is not None:
            self.counts.cached = min(piece.cached, len(self.request.prompt))
        if piece.read is not None and (piece.cached or 0) < piece.read < length:
            self.request.listener.on_prefill(piece.read, length)
            self._on_news()

    async def _emit(self, choice: Choice) -> Reason | None:
        listener = self.request.listener
        while not listener.has_room():
            self.room.clear()
            await self.room.wait()
        self._reply.append(choice.token)
        self._failures, self._progress_at = 0, time.monotonic()
        is_stopped = listener.on_token(choice)
        self._on_news()
        return "stop" if is_stopped else self.request.criterion.after(choice.token, len(self._reply))

    def _next_call(self) -> Call:
        request, plan = self.request, self._steering.plan(self._reply)
        room = max(1, request.criterion.max_tokens - len(self._reply))
        self._calls += 1
        # With one seed, each call would draw the same numbers as the first.
        seed = xxhash.xxh32_intdigest(struct.pack("<qqq", request.sampling.seed, len(self._reply), self._calls)) >> 1
        return Call(
            request.prompt + self._reply,
            request.owner,
            min(room, plan.max_tokens or room),
            replace(request.sampling, seed=seed),
            self._penalties,
            request.hidden_length,
            plan.biases,
            request.criterion.end_tokens,
            plan.schema,
        )
