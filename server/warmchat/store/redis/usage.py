"""Token counts in Redis: a hash for each owner, with a field for each day and count, and a sorted set of the owners."""

import secrets
from urllib.parse import quote

from warmchat.store.interface import DayUsage
from warmchat.store.redis.link import Link

COUNTS = DayUsage._fields[1:]

# The link sends a command again if its connection breaks. KEYS[3] marks this one as done, so that it counts once.
ADD = """
redis.call('ZADD', KEYS[2], 0, ARGV[1])
if redis.call('SET', KEYS[3], '', 'NX', 'EX', 30) then
  for index = 2, #ARGV, 2 do redis.call('HINCRBY', KEYS[1], ARGV[index], ARGV[index + 1]) end
end
"""
RESTORE = """
redis.call('ZADD', KEYS[2], 0, ARGV[1])
for index = 2, #ARGV, 2 do
  if (tonumber(redis.call('HGET', KEYS[1], ARGV[index])) or -1) < tonumber(ARGV[index + 1]) then
    redis.call('HSET', KEYS[1], ARGV[index], ARGV[index + 1])
  end
end
"""
# Unlike MULTI, a script that only removes works when Redis is out of memory.
DELETE = "redis.call('UNLINK', KEYS[1]) redis.call('ZREM', KEYS[2], ARGV[1])"


def _fields(usage: DayUsage) -> list[str | int]:
    return [part for name in COUNTS for part in (f"{usage.day} {name}", getattr(usage, name))]


class RedisUsage:
    def __init__(self, link: Link) -> None:
        self._link, self._owners = link, link.name("{usage}:owners")

    async def add(self, owner: str, usage: DayUsage) -> None:
        done = self._link.name(f"{{usage}}:added:{secrets.token_hex(12)}")
        async with self._link.reaching():
            await self._link.redis.eval(ADD, 3, self._of(owner), self._owners, done, owner, *_fields(usage))

    async def restore(self, owner: str, usage: DayUsage) -> None:
        async with self._link.reaching():
            await self._link.redis.eval(RESTORE, 2, self._of(owner), self._owners, owner, *_fields(usage))

    async def days(self, owner: str, since: str) -> list[DayUsage]:
        async with self._link.reaching():
            fields = await self._link.redis.hgetall(self._of(owner))
        days = sorted({field.partition(" ")[0] for field in fields})
        return [
            DayUsage(day, *(int(fields.get(f"{day} {name}", 0)) for name in COUNTS)) for day in days if day >= since
        ]

    async def owners(self, after: str | None, limit: int) -> list[str]:
        start = "-" if after is None else f"({after}"
        async with self._link.reaching():
            return list(await self._link.redis.zrangebylex(self._owners, start, "+", 0, limit))

    async def delete(self, owner: str) -> None:
        async with self._link.reaching():
            await self._link.redis.eval(DELETE, 2, self._of(owner), self._owners, owner)

    def _of(self, owner: str) -> str:
        return self._link.name(f"{{usage}}:of:{quote(owner, safe='')}")
