"""The store's methods, as Redis commands and scripts. Two sorted sets index the sessions by time."""

import itertools
import json
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

from redis.exceptions import NoScriptError, WatchError

from warmchat.errors import StartupError
from warmchat.protocol.messages import Message
from warmchat.store.documents import (
    FORMAT,
    check_format,
    dump,
    dump_event,
    dump_meta,
    encode,
    intact,
    load_event,
    load_message,
    load_meta,
    load_metadata,
    load_session,
    load_title,
)
from warmchat.store.feed import Feed
from warmchat.store.interface import (
    Append,
    DayUsage,
    Encoded,
    Erasure,
    Leases,
    Listener,
    Matches,
    Meta,
    Row,
    Scanned,
    SessionKey,
    Signal,
    Stored,
    StoreUnavailable,
    Summary,
)
from warmchat.store.redis.erasures import Erasures
from warmchat.store.redis.files import RedisFiles
from warmchat.store.redis.index import PROGRESS, WORDS, index_all
from warmchat.store.redis.leases import RedisLeases
from warmchat.store.redis.link import Link, key_of, script, tag_of
from warmchat.store.redis.relay import Relay
from warmchat.store.redis.usage import RedisUsage
from warmchat.store.words import words_of
from warmchat.workers import on_thread_if_large

Action = Literal["commit", "stage", "unstage"]

PARTS = ("session", "events", "messages", "order", "turns")
READ_MESSAGES = 500  # asked for in one command
LISTED_SESSIONS = 1000  # likewise
SUMMARY = ("title", "meta", "metadata")
UPGRADE = """
if tonumber(redis.call('GET', KEYS[1])) < tonumber(ARGV[1]) then redis.call('MSET', KEYS[1], ARGV[1], KEYS[2], -1) end
"""
SET_IF_EXISTS = "return redis.call('HEXISTS', KEYS[1], 'meta') == 1 and redis.call('HSET', KEYS[1], unpack(ARGV)) >= 0"


def _summary(session_id: str, title: str | None, meta_text: str, metadata: str | None) -> Summary:
    meta = intact(load_meta, meta_text) or Meta("", 0, 0)
    return Summary(
        session_id, load_title(title or ""), meta.created, meta.updated, load_metadata(metadata), meta.assistant
    )


def _load_session(
    title: str | None, meta: str, messages: list[tuple[str, str | None]], log: str, metadata: str | None
) -> Stored:
    turns, events = map(list, json.loads(log))  # Lua encodes an empty array as an object
    return load_session(title or "", meta, messages, dict(zip(turns[::2], turns[1::2], strict=True)), events, metadata)


def _check_eviction(policy: str, where: str) -> None:
    if policy.startswith("allkeys-"):
        raise StartupError(
            f"{where} has maxmemory-policy {policy}, which would drop parts of sessions: "
            "set maxmemory-policy to noeviction"
        )


class RedisStore:
    def __init__(self, url: str, prefix: str, lease: float) -> None:
        """Does not connect. Use `open`, which also checks the data format and loads the append script."""
        self._link = link = Link(url, prefix)
        self.description, self._redis, self._reaching = link.description, link.redis, link.reaching
        self._name, self._channel, self._by_age = link.name, link.channel, link.name("by-age")
        self._script, self._script_sha = script("append"), ""
        self._feed = Feed()
        self._relay = Relay(self._redis, self._feed)
        self._leases = RedisLeases(link, self._relay, lease)
        self._erasures, self._files = Erasures(link, self._relay), RedisFiles(link)
        self._usage = RedisUsage(link)
        self.leases: Leases = self._leases

    @classmethod
    async def open(cls, url: str, prefix: str = "warmchat", lease: float = 5.0) -> Self:
        store = cls(url, prefix, lease)
        try:
            async with store._reaching():
                _check_eviction((await store._link.info("memory")).get("maxmemory_policy", ""), store.description)
                await store.check()
                check_format(await store._redis.get(store._name("format")), store.description)
                await store._redis.eval(UPGRADE, 2, store._name("format"), store._name(PROGRESS), FORMAT)
                store._script_sha = await store._redis.script_load(store._script)
        except (StoreUnavailable, StartupError) as error:
            await store.close()
            raise StartupError(f"cannot use {error}" if isinstance(error, StoreUnavailable) else error) from None
        return store

    async def check_readable(self) -> None:
        """For a store that is only read, in place of `open`, which would upgrade the format under a running server."""
        async with self._reaching():
            found = await self._redis.get(self._name("format"))
        if found is None:
            raise StartupError(f"{self.description} has no {self._name('format')}: give the server's --redis-prefix")
        check_format(found, self.description)

    async def append(self, batch: Sequence[Append]) -> list[bool]:
        applied = await self._run_appends(batch, "commit")
        for append, done in zip(batch, applied, strict=True):
            if done:
                self._feed.publish(append.key, append.events)
        return applied

    async def stage(self, append: Append, rows: list[Row]) -> bool:
        return (await self._run_appends([replace(append, encoded=Encoded([], rows))], "stage"))[0]

    async def unstage(self, append: Append) -> None:
        await self._run_appends([replace(append, encoded=Encoded([], []))], "unstage")

    async def load(self, key: SessionKey) -> Stored | None:
        async with self._reaching():
            found = await self._redis.eval(script("load"), len(PARTS), *(self._name(part, key) for part in PARTS))
        if not found:
            return None
        title, meta, ids, newest, log, metadata = found
        order = list(json.loads(ids))
        messages = list(zip(order, [*await self._bodies(key, order[:-1]), newest], strict=False))
        if missing := next((name for name, body in messages if body is None), None):
            async with self._reaching():
                if await self._redis.lpos(self._name("order", key), missing) is None:  # it was deleted meanwhile
                    return None
        parts = title, meta, messages, log, metadata
        return await on_thread_if_large(parts, partial(_load_session, *parts))

    async def last_write(self, key: SessionKey) -> tuple[int, str] | None:
        async with self._reaching():
            seq, writer = await self._redis.hmget(self._name("session", key), "seq", "writer")
        return (int(seq), writer) if seq else None

    async def subscribe(self, key: SessionKey, after: int, listener: Listener) -> None:
        self._feed.add(key, listener)
        async with self._reaching():
            await self._relay.follow(self._channel(key), key)
            entries = await self._redis.xrange(self._name("events", key), f"{after + 1}-0")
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

    async def announce(self, erasure: Erasure) -> None:
        await self._erasures.announce(erasure)

    async def on_erasure(self, forget: Callable[[Erasure], Awaitable[None]]) -> None:
        await self._erasures.listen(forget)

    async def put(self, key: SessionKey, stored: Stored) -> bool:
        """Write a whole session in one transaction. Returns False, and writes nothing, if the key is taken."""
        session, last, meta = self._name("session", key), stored.events[-1], stored.meta
        async with self._reaching(), self._redis.pipeline(transaction=True) as writes:
            await writes.watch(session)
            if await writes.exists(session):
                return False
            writes.multi()
            fields = {"title": stored.title, "writer": last.writer, "seq": last.seq, "meta": dump_meta(meta)}
            fields |= {WORDS + message["id"]: words_of(message) for message in stored.messages}
            writes.hset(session, mapping=fields | {"metadata": dump(stored.metadata)})
            for event in stored.events:
                writes.xadd(self._name("events", key), {"e": dump_event(event)}, f"{event.seq}-0")
            for message in stored.messages:
                writes.hset(self._name("messages", key), message["id"], dump(message))
                writes.rpush(self._name("order", key), message["id"])
            if stored.turns:
                writes.hset(self._name("turns", key), mapping=stored.turns)
            writes.zadd(self._link.by_owner(key.owner), {key.id: meta.updated})
            try:
                await writes.zadd(self._by_age, {tag_of(key): meta.updated}).execute()
            except WatchError:
                return False
        return True

    async def summary(self, key: SessionKey) -> Summary | None:
        async with self._reaching():
            title, meta, metadata = await self._redis.hmget(self._name("session", key), SUMMARY)
        return _summary(key.id, title, meta, metadata) if meta else None

    async def summaries(self, owner: str, before: tuple[float, str] | None, limit: int) -> list[Summary]:
        index, newest = self._link.by_owner(owner), before[0] if before else "+inf"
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
                    reads.hmget(self._name("session", SessionKey(owner, name)), SUMMARY)
                for (name, updated), (title, meta, metadata) in zip(page, await reads.execute(), strict=True):
                    if meta:
                        found.append(replace(_summary(name, title, meta, metadata), updated=updated))
        return found[:limit]

    async def unused_since(self, time: float, limit: int) -> list[SessionKey]:
        async with self._reaching():
            tags = await self._redis.zrangebyscore(self._by_age, "-inf", f"({time!r}", 0, limit)
        return list(map(key_of, tags))

    async def session_keys(self, owner: str | None = None) -> list[SessionKey]:
        index = self._by_age if owner is None else self._link.by_owner(owner)
        names: set[str] = set()
        cursor = None
        while cursor != 0:
            async with self._reaching():
                cursor, page = await self._redis.zscan(index, cursor or 0, count=LISTED_SESSIONS)
            names.update(name for name, _ in page)
        return [key_of(name) if owner is None else SessionKey(owner, name) for name in names]

    async def rename(self, key: SessionKey, title: str) -> bool:
        async with self._reaching():
            return bool(await self._redis.eval(SET_IF_EXISTS, 1, self._name("session", key), "title", title))

    async def set_metadata(self, key: SessionKey, metadata: dict[str, Any]) -> None:
        async with self._reaching():
            await self._redis.eval(SET_IF_EXISTS, 1, self._name("session", key), "metadata", dump(metadata))

    async def scan(self, owner: str, before: tuple[float, str] | None, words: Sequence[str]) -> list[Scanned]:
        around_id = self._name("session", SessionKey(owner, " ")).rsplit(" ", 1)
        start = (repr(before[0]), before[1]) if before else ("+inf", "")
        async with self._reaching():
            source = script("match", "scan")
            found = await self._redis.eval(source, 1, self._link.by_owner(owner), *around_id, *start, *words)
        return [
            Scanned(name, load_title(title), float(score), Matches(masks, "0" if is_long else None))
            for name, title, score, masks, is_long in json.loads(found)
        ]

    async def scan_rest(self, key: SessionKey, words: Sequence[str], rest: str) -> Matches:
        """`rest` is the number of messages that have been looked through."""
        keys = self._name("session", key), self._name("order", key)
        async with self._reaching():
            masks, end = json.loads(await self._redis.eval(script("match", "scan_rest"), 2, *keys, rest, *words))
        return Matches(masks, str(end) if end > int(rest) else None)

    async def message(self, key: SessionKey, name: str) -> Message | None:
        async with self._reaching():
            body = await self._redis.hget(self._name("messages", key), name)
        return await on_thread_if_large(body, partial(intact, load_message, body))

    async def complete_index(self) -> None:
        await index_all(self._link)

    async def scrub(self, erasures: Sequence[Erasure]) -> None:
        await self._files.scrub(erasures)

    async def delete(self, key: SessionKey, at: int | None = None) -> bool:
        names, wrap = [self._name(part, key) for part in PARTS], self._relay.wrap
        news = [self._channel(key), wrap(Signal("deleted")), *self._erasures.notice_of_deletion(key)]
        async with self._reaching():
            outcome = await self._redis.eval(script("delete"), len(names), *names, "" if at is None else at, *news)
            if outcome >= 0:
                writes = self._redis.pipeline(transaction=False).zrem(self._link.by_owner(key.owner), key.id)
                await writes.zrem(self._by_age, tag_of(key)).execute()
        if outcome > 0:
            self._feed.publish(key, [Signal("deleted")])
        return bool(outcome > 0)

    async def add_usage(self, owner: str, usage: DayUsage) -> None:
        await self._usage.add(owner, usage)

    async def restore_usage(self, owner: str, usage: DayUsage) -> None:
        await self._usage.restore(owner, usage)

    async def usage(self, owner: str, since: str = "") -> list[DayUsage]:
        return await self._usage.days(owner, since)

    async def usage_owners(self, after: str | None, limit: int) -> list[str]:
        return await self._usage.owners(after, limit)

    async def delete_usage(self, owner: str) -> None:
        await self._usage.delete(owner)

    async def check(self) -> None:
        async with self._reaching():
            await self._redis.set(self._name("format"), FORMAT, nx=True)

    async def close(self) -> None:
        await self._files.close()
        await self._erasures.close()
        await self._relay.close()
        await self._redis.aclose()

    async def _bodies(self, key: SessionKey, ids: list[str]) -> list[str | None]:
        bodies: list[str | None] = []
        while wanted := ids[len(bodies) : len(bodies) + READ_MESSAGES]:
            async with self._reaching():
                bodies += await self._redis.eval(script("bodies"), 1, self._name("messages", key), *wanted)
        return bodies

    async def _run_appends(self, batch: Sequence[Append], action: Action) -> list[bool]:
        async with self._reaching():
            try:
                return await self._send(batch, action)
            except NoScriptError:  # Redis has restarted, perhaps empty, so restore the format key and the script
                await self.check()
                await self._redis.script_load(self._script)
                return await self._send(batch, action)

    async def _send(self, batch: Sequence[Append], action: Action) -> list[bool]:
        writes = self._redis.pipeline(transaction=False)
        # Write the indexes first: if the append then fails, readers skip an index entry that has no session.
        for append in batch if action == "commit" else ():
            self._leases.note(writes, append)
            if append.meta:
                writes.zadd(self._link.by_owner(append.key.owner), {append.key.id: append.meta.updated}, gt=True)
                writes.zadd(self._by_age, {tag_of(append.key): append.meta.updated}, gt=True)
        index_writes = len(writes)
        for are_deltas, run in itertools.groupby(batch, lambda append: action == "commit" and append.is_only_an_event):
            if are_deltas:  # in one call, as the client's work for a call is several times the script's
                writes.evalsha(self._script_sha, 0, *self._delta_arguments(run))
                continue
            for append in run:
                keys = [self._name(part, append.key) for part in PARTS]
                writes.evalsha(self._script_sha, len(keys), *keys, *self._arguments(append, action))
        results = await writes.execute(raise_on_error=False)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [bool(applied) for result in results[index_writes:] for applied in result]

    def _delta_arguments(self, deltas: Iterable[Append]) -> list[str]:
        """For `append.lua`."""
        lease = self._leases.milliseconds
        rows = [
            (self._name("", each.key), each.writer, each.after, lease * each.leased, int(each.key in self._feed), event)
            for each in deltas
            for event in map(dump_event, each.events)
        ]
        return [dump(rows), dump({"feed": self._link.feed, "origin": self._relay.origin})]

    def _arguments(self, append: Append, action: Action) -> list[str]:
        """For `append.lua`. Events and messages are arguments of their own, which Redis need not parse."""
        events, rows = encode(append)
        change = {
            "action": action,
            "writer": append.writer,
            "after": append.after,
            "claim": append.claim,
            "lease": self._leases.milliseconds * append.leased,
            "title": append.title,
            "meta": dump_meta(append.meta) if append.meta else False,
            "metadata": dump(append.metadata) if append.metadata else False,
            "events": len(events),
            "staged": append.staged,
            "turns": append.turns,
            "keep_from": append.keep_from,
            "channel": self._channel(append.key),
            "origin": self._relay.origin,
            "own": int(append.key in self._feed),
        }
        return [dump(change), *events, *itertools.chain.from_iterable(rows)]
