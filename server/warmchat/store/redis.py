"""The Redis store. One session's keys share a hash tag; two sorted sets index the sessions by time."""

import asyncio
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import resources
from typing import Any, Self
from urllib.parse import quote, unquote

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError

from warmchat.errors import StartupError, first_line
from warmchat.store.documents import FORMAT, check_format, dump, dump_event, dump_meta, load_event, load_meta
from warmchat.store.feed import Feed
from warmchat.store.interface import Append, Listener, SessionKey, Signal, Stored, StoreUnavailable, Summary
from warmchat.store.redis_relay import Relay

PREFIX = "warmchat"
BY_AGE = f"{PREFIX}:by-age"
PARTS = ("session", "events", "messages", "order", "turns")
TIMEOUT_SECONDS = 5


def _tag(key: SessionKey) -> str:
    return f"{quote(key.owner, safe='')}/{key.id}"


def _name(key: SessionKey, part: str) -> str:
    return f"{PREFIX}:{{{_tag(key)}}}:{part}"


def _by_owner(owner: str) -> str:
    return f"{PREFIX}:by-owner:{quote(owner, safe='')}"


class RedisStore:
    def __init__(self, url: str) -> None:
        """Does not connect; see `open`."""
        try:
            # Every write is idempotent, so one quick retry can replace a connection that a restart has closed.
            pool = BlockingConnectionPool.from_url(
                url, decode_responses=True, protocol=2, socket_timeout=None, retry=Retry(NoBackoff(), 1)
            )
        except ValueError:
            raise StartupError("--redis-url: expected a URL such as redis://127.0.0.1:6379/0") from None
        options = pool.connection_kwargs
        place = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.description = f"Redis, {place}"
        self._database_number = options.get("db", 0)
        self._redis: Any = Redis.from_pool(pool)
        self._script = resources.files(__package__).joinpath("append.lua").read_text()
        self._script_sha = ""
        self._feed = Feed()
        self._relay = Relay(self._redis, self._feed)

    @classmethod
    async def open(cls, url: str) -> Self:
        store = cls(url)
        try:
            async with store._reaching():
                await store.check()
                check_format(await store._redis.get(f"{PREFIX}:format"), store.description)
                store._script_sha = await store._redis.script_load(store._script)
        except (StoreUnavailable, StartupError) as error:
            await store.close()
            raise StartupError(f"cannot use {error}" if isinstance(error, StoreUnavailable) else error) from None
        return store

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        async with self._reaching():
            try:
                applied = await self._send(batch)
            except NoScriptError:  # Redis has restarted, perhaps empty, and this puts its format back
                await self.check()
                await self._redis.script_load(self._script)
                applied = await self._send(batch)
        for append, done in zip(batch, applied, strict=True):
            if done:
                self._feed.publish(append.key, append.events)
        return applied

    async def load(self, key: SessionKey) -> Stored | None:
        async with self._reaching():
            reads = self._redis.pipeline(transaction=True)
            reads.hgetall(_name(key, "session")).xrange(_name(key, "events")).hgetall(_name(key, "messages"))
            reads.lrange(_name(key, "order"), 0, -1).hgetall(_name(key, "turns"))
            session, entries, bodies, order, turns = await reads.execute()
        if not session:
            return None
        events = [load_event(fields["e"]) for _, fields in entries]
        messages = [json.loads(bodies[message]) for message in order]
        return Stored(session["title"], load_meta(session["meta"]), messages, turns, events)

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        self._feed.add(key, listener)
        async with self._reaching():
            await self._relay.join(self._channel(key), key)
            entries = await self._redis.xrange(_name(key, "events"), f"{after + 1}-0")
        for _, fields in entries:
            listener(load_event(fields["e"]))

    async def unsubscribe(self, key: SessionKey, listener: Listener) -> None:
        self._feed.remove(key, listener)
        if key not in self._feed:
            await self._relay.leave(self._channel(key))

    async def signal(self, key: SessionKey, signal: Signal) -> None:
        self._feed.publish(key, [signal])
        async with self._reaching():
            await self._redis.publish(self._channel(key), self._relay.wrap(signal))

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        index, newest = _by_owner(owner), before[0] if before else "+inf"
        found: list[Summary] = []
        async with self._reaching():
            offset = 0
            while len(found) < limit:
                page = await self._redis.zrevrangebyscore(index, newest, "-inf", offset, limit, withscores=True)
                if not page:
                    break
                offset += len(page)
                page = [(name, updated) for name, updated in page if not before or (updated, name) < before]
                reads = self._redis.pipeline(transaction=False)
                for name, _ in page:
                    reads.hmget(_name(SessionKey(owner, name), "session"), "title", "meta")
                for (name, updated), (title, meta) in zip(page, await reads.execute(), strict=True):
                    if meta:
                        found.append(Summary(name, title, load_meta(meta).created, updated))
        return found[:limit]

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        async with self._reaching():
            tags = await self._redis.zrangebyscore(BY_AGE, "-inf", f"({time!r}", 0, limit)
        return [SessionKey(*map(unquote, tag.split("/"))) for tag in tags]

    async def rename(self, key: SessionKey, title: str) -> bool:
        script = "return redis.call('EXISTS', KEYS[1]) == 1 and redis.call('HSET', KEYS[1], 'title', ARGV[1]) >= 0"
        async with self._reaching():
            return bool(await self._redis.eval(script, 1, _name(key, "session"), title))

    async def delete(self, key: SessionKey) -> bool:
        async with self._reaching():
            writes = self._redis.pipeline(transaction=False).delete(*(_name(key, part) for part in PARTS))
            removed, *_ = await writes.zrem(_by_owner(key.owner), key.id).zrem(BY_AGE, _tag(key)).execute()
        if removed:
            await self.signal(key, Signal("deleted"))
        return bool(removed)

    async def check(self) -> None:
        async with self._reaching():
            await self._redis.set(f"{PREFIX}:format", FORMAT, nx=True)

    async def close(self) -> None:
        await self._relay.close()
        await self._redis.aclose()

    def _channel(self, key: SessionKey) -> str:
        return _name(key, f"feed-{self._database_number}")  # channels are common to all databases

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                yield
        except TimeoutError:
            raise StoreUnavailable(f"{self.description}: no answer in {TIMEOUT_SECONDS} s") from None
        except (RedisError, OSError) as error:
            # A pipeline's error quotes its command, which holds people's text.
            cause = first_line(error).rpartition("of pipeline caused error: ")[2]
            raise StoreUnavailable(f"{self.description}: {cause}") from None

    async def _send(self, batch: Sequence[Append]) -> list[bool]:
        writes = self._redis.pipeline(transaction=False)
        # The indexes lie in other hash slots than a session. They go first: an entry without a session is skipped.
        for append in batch:
            if append.meta:
                writes.zadd(_by_owner(append.key.owner), {append.key.id: append.meta.updated}, gt=True)
                writes.zadd(BY_AGE, {_tag(append.key): append.meta.updated}, gt=True)
        for append in batch:
            keys = [_name(append.key, part) for part in PARTS]
            writes.evalsha(self._script_sha, len(keys), *keys, self._change(append))
        results = await writes.execute(raise_on_error=False)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [bool(result) for result in results[len(results) - len(batch) :]]

    def _change(self, append: Append) -> str:
        return dump(
            {
                "writer": append.writer,
                "after": append.after,
                "claim": append.claim,
                "title": append.title,
                "meta": dump_meta(append.meta) if append.meta else False,
                "events": [dump_event(event) for event in append.events],
                "messages": [(message["id"], dump(message)) for message in append.messages],
                "turns": append.turns,
                "keep_from": append.keep_from,
                "channel": self._channel(append.key),
                "origin": self._relay.origin,
                "own": int(append.key in self._feed),
            }
        )
