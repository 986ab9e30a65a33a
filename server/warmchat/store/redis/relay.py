"""Relays other servers' events and signals to this process's feed, over one Redis pub/sub connection."""

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from redis import RedisError

from warmchat.store.documents import dump, load_event
from warmchat.store.feed import Feed
from warmchat.store.interface import SessionKey, Signal

RETRY_SECONDS = 0.5
QUIET_SECONDS = 3.0


class Relay:
    """A message is `<origin> event <document>` or `<origin> signal <document>`."""

    def __init__(self, redis: Any, feed: Feed) -> None:
        self.origin = secrets.token_hex(6)
        self._redis, self._pubsub, self._feed = redis, redis.pubsub(), feed
        self._keys: dict[str, SessionKey] = {}
        self._confirmed: dict[str, asyncio.Event] = {}
        self._commands = asyncio.Lock()
        self._reader: asyncio.Task[None] | None = None

    def wrap(self, signal: Signal) -> str:
        return f"{self.origin} signal {dump(astuple(signal))}"

    async def join(self, channel: str, key: SessionKey) -> None:
        """Subscribe to a channel, and wait for Redis to confirm, so that nothing published later is missed."""
        self._keys[channel] = key
        confirmed = self._confirmed.setdefault(channel, asyncio.Event())
        async with self._commands:
            await self._pubsub.subscribe(channel)
        self._reader = self._reader or asyncio.create_task(self._read())
        await confirmed.wait()

    async def leave(self, channel: str) -> None:
        self._keys.pop(channel, None)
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
                if message["channel"] in self._keys:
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
                self._feed.publish(self._keys[channel], [Signal("missed")])
                # append.lua publishes only if the channel has subscribers besides us. While we were disconnected, it
                # may have counted another server's subscription as ours and not published, so tell that server too.
                await self._redis.publish(channel, self.wrap(Signal("missed")))
        elif message["type"] == "message":
            origin, kind, document = message["data"].split(" ", 2)
            if origin != self.origin:
                notice = load_event(document) if kind == "event" else Signal(*json.loads(document))
                self._feed.publish(self._keys[channel], [notice])
