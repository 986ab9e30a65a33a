"""Leases in Redis. A lease is a field of its session's hash, and every write checks it against Redis's clock.

A sorted set holds the time at which each running turn should next be checked for a dead server. That time is only a
hint, so it can come from the servers' own clocks.
"""

import time
from collections.abc import Sequence
from typing import Any

from warmchat.store.interface import Append, Hold, SessionKey, Signal
from warmchat.store.redis.link import Link, key_of, script, tag_of
from warmchat.store.redis.relay import Relay

ORPHANS_AT_ONCE = 16  # a small batch, so that a dead server's turns are spread over the other servers
TAKE_ORPHANS = """
local due = redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', ARGV[1], 'LIMIT', 0, ARGV[3])
for _, tag in ipairs(due) do redis.call('ZADD', KEYS[1], ARGV[2], tag) end
return due
"""


class RedisLeases:
    def __init__(self, link: Link, relay: Relay, seconds: float) -> None:
        self._link, self._relay, self._seconds = link, relay, seconds
        self.milliseconds = max(1, round(seconds * 1000))
        # An expired turn is listed as an orphan only after this delay, so that a server with a socket attached to the
        # session gets the first chance to take it over.
        self._grace = min(1.0, seconds / 2)
        self._running = link.name("running")
        self._lease, self._take_orphans = map(link.redis.register_script, (script("lease"), TAKE_ORPHANS))

    def note(self, writes: Any, append: Append) -> None:
        """Queue on the pipeline `writes` any update that this append needs in the sorted set of running turns."""
        if append.leased and (append.meta or append.claim):
            self._look_again(writes, [append.key], self._seconds)
        elif append.meta:
            writes.zrem(self._running, tag_of(append.key))

    async def left(self, key: SessionKey) -> float:
        async with self._link.reaching():
            return float(await self._lease([self._link.name("session", key)], ["", 0])) / 1000

    async def renew(self, holds: Sequence[Hold]) -> None:
        async with self._link.reaching():
            writes = await self._set(holds, self.milliseconds)
            await writes.execute()

    async def release(self, holds: Sequence[Hold]) -> None:
        async with self._link.reaching():
            writes = await self._set(holds, 0)
            for hold in holds:
                writes.publish(self._link.channel(hold.key), self._relay.wrap(Signal("released")))
            await writes.execute()

    async def orphans(self) -> list[SessionKey]:
        now = time.time()
        async with self._link.reaching():
            tags = await self._take_orphans([self._running], [now, now + 2 * self._grace, ORPHANS_AT_ONCE])
        return list(map(key_of, tags))

    async def dismiss(self, key: SessionKey) -> None:
        async with self._link.reaching():
            await self._link.redis.zrem(self._running, tag_of(key))

    async def _set(self, holds: Sequence[Hold], milliseconds: int) -> Any:
        writes = self._link.redis.pipeline(transaction=False)
        for key, writer in holds:
            await self._lease([self._link.name("session", key)], [writer, milliseconds], writes)
        if holds:
            self._look_again(writes, [hold.key for hold in holds], milliseconds / 1000)
        return writes

    def _look_again(self, writes: Any, keys: Sequence[SessionKey], seconds: float) -> None:
        writes.zadd(self._running, dict.fromkeys(map(tag_of, keys), time.time() + seconds + self._grace))
