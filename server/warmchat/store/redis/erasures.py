"""Tells the other servers that text has been removed, and waits until each has dropped its copies.

A server that was cut off catches up from a stream of the latest erasures, which holds only ids.
"""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from warmchat.store.documents import dump
from warmchat.store.interface import Erasure, SessionKey, StoreUnavailable
from warmchat.store.redis.link import Link, script
from warmchat.store.redis.relay import MISSED, RETRY_SECONDS, Relay

log = logging.getLogger(__name__)

EVERY_SERVER = SessionKey("", "")  # no session has this key, so its channel is used for broadcasts
ANSWER_SECONDS = 6.0  # a server that takes longer is paused or cut off, and forgets as soon as it runs again


def _load_erasure(text: str) -> Erasure:
    key, message = json.loads(text)
    return Erasure(SessionKey(*key), message)


class Erasures:
    def __init__(self, link: Link, relay: Relay) -> None:
        self._link, self._relay = link, relay
        self._channel, self._stream = link.channel(EVERY_SERVER), link.name("erasures")
        self._forget: Callable[[Erasure], Awaitable[None]] | None = None
        self._listening = asyncio.Event()
        self._last_heard = "0-0"  # the id of an entry in the stream
        self._answers: dict[str, asyncio.Semaphore] = {}  # by token, each released once for each answer
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, forget: Callable[[Erasure], Awaitable[None]]) -> None:
        self._forget = forget
        async with self._link.reaching():
            for entry, _ in await self._link.redis.xrevrange(self._stream, count=1):
                self._last_heard = entry
            await self._relay.join(self._channel, self._receive)
        self._listening.set()

    def notice_of_deletion(self, key: SessionKey) -> tuple[str, str]:
        """A channel and a message to publish with a deletion, in case its server dies before it can `announce` it."""
        return self._channel, f"{self._relay.origin} erased {dump([dump(Erasure(key)), None, None])}"

    async def announce(self, erasure: Erasure) -> None:
        token, start = secrets.token_hex(8), f"{self._relay.origin} erased "
        answers = self._answers[token] = asyncio.Semaphore(0)
        try:
            async with self._link.reaching():
                await self._listening.wait()
                arguments = self._channel, start, token, dump(erasure)
                servers = await self._link.redis.eval(script("announce"), 1, self._stream, *arguments)
            async with asyncio.timeout(ANSWER_SECONDS):
                for _ in range(servers - 1):
                    await answers.acquire()
        except TimeoutError:
            log.warning("A replica has not confirmed an erasure", extra={"session": erasure.key.id})
        finally:
            del self._answers[token]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _receive(self, kind: str, document: str) -> None:
        if kind == "erased":
            erasure, token, entry = json.loads(document)
            self._last_heard = entry or self._last_heard
            self._spawn(self._answer(_load_erasure(erasure), token))
        elif kind == "forgotten" and document in self._answers:
            self._answers[document].release()
        elif (kind, document) == MISSED:
            self._spawn(self._catch_up(self._last_heard))

    async def _answer(self, erasure: Erasure, token: str | None) -> None:
        assert self._forget
        await self._forget(erasure)
        if token:
            with suppress(StoreUnavailable):
                async with self._link.reaching():
                    await self._link.redis.publish(self._channel, f"{self._relay.origin} forgotten {token}")

    async def _catch_up(self, after: str) -> None:
        while True:
            with suppress(StoreUnavailable):
                async with self._link.reaching():
                    entries = await self._link.redis.xrange(self._stream, f"({after}")
                break
            await asyncio.sleep(RETRY_SECONDS)
        for entry, fields in entries:
            self._last_heard = entry
            await self._answer(_load_erasure(fields["e"]), None)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
