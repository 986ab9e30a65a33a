"""Relays other servers' events and signals to this process's feed, over one Redis pub/sub connection."""

import asyncio
import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from typing import Any

from redis import RedisError

from warmchat.store.documents import dump, load_event
from warmchat.store.feed import Feed
from warmchat.store.interface import SessionKey, Signal

RETRY_SECONDS = 0.5
QUIET_SECONDS = 3.0
MISSED = "signal", dump(astuple(Signal("missed")))  # what a receiver is given after its subscription was lost

Receiver = Callable[[str, str], None]  # takes a message's kind and its document


class Relay:
    """A message is `<origin> <kind> <document>`. On a session's channel, its kind is `event` or `signal`."""

    def __init__(self, redis: Any, feed: Feed) -> None:
        self.origin = secrets.token_hex(6)
        self._redis, self._pubsub, self._feed = redis, redis.pubsub(), feed
        self._receivers: dict[str, Receiver] = {}  # by channel
        self._confirmed: dict[str, asyncio.Event] = {}
        self._commands = asyncio.Lock()
        self._reader: asyncio.Task[None] | None = None

    def wrap(self, signal: Signal) -> str:
        return f"{self.origin} signal {dump(astuple(signal))}"

    async def follow(self, channel: str, key: SessionKey) -> None:
        """Pass a session's events and signals on to the feed."""
        await self.join(channel, partial(self._publish, key))

    async def join(self, channel: str, receiver: Receiver) -> None:
        """Subscribe to a channel, and wait for Redis to confirm, so that nothing published later is missed."""
        self._receivers[channel] = receiver
        confirmed = self._confirmed.setdefault(channel, asyncio.Event())
        async with self._commands:
            await self._pubsub.subscribe(channel)
        self._reader = self._reader or asyncio.create_task(self._read())
        await confirmed.wait()

    async def leave(self, channel: str) -> None:
        self._receivers.pop(channel, None)
        self._confirmed.pop(channel, None)
        with suppress(RedisError, OSError):
            async with self._commands:
                await self._pubsub.unsubscribe(channel)

    async def close(self) -> None:
        if self._reader:
            self._reader.cancel()
            await asyncio.wait([self._reader], timeout=1)
        await self._pubsub.aclose()

    async def _read(self) -> None:
        while True:
            try:
                message = await self._pubsub.get_message(timeout=QUIET_SECONDS) or await self._probe()
                if message["channel"] in self._receivers:
                    await self._handle(message)
            except (RedisError, OSError):
                # Connecting again renews the subscriptions.
                await asyncio.sleep(RETRY_SECONDS)
                with suppress(RedisError, OSError):
                    async with self._commands:
                        await self._pubsub.connection.disconnect(nowait=True)
                        await self._pubsub.connect()

    async def _probe(self) -> dict[str, Any]:
        """Ping Redis after a silence, because a connection can be dead without having been closed."""
        async with self._commands:
            await self._pubsub.ping()
        message: dict[str, Any] | None = await self._pubsub.get_message(timeout=QUIET_SECONDS)
        if not message:
            raise ConnectionError
        return message

    async def _handle(self, message: dict[str, Any]) -> None:
        channel = message["channel"]
        if message["type"] == "subscribe":
            is_renewed = self._confirmed[channel].is_set()
            self._confirmed[channel].set()
            if is_renewed:
                self._receivers[channel](*MISSED)
                # append.lua publishes only if the channel has subscribers besides us. While we were disconnected, it
                # may have counted another server's subscription as ours and not published, so tell that server too.
                await self._redis.publish(channel, self.wrap(Signal("missed")))
        elif message["type"] == "message":
            origin, kind, document = message["data"].split(" ", 2)
            if origin != self.origin:
                self._receivers[channel](kind, document)

    def _publish(self, key: SessionKey, kind: str, document: str) -> None:
        self._feed.publish(key, [load_event(document) if kind == "event" else Signal(*json.loads(document))])
