"""The migration to format 3, which makes searchable the messages that were stored without their words.

While it is due, a key records how far it has come in the order of the sessions' last use. So it goes on after a kill.
"""

import asyncio

from warmchat.protocol.messages import is_running
from warmchat.store.documents import dump, intact, load_message
from warmchat.store.interface import SessionKey
from warmchat.store.redis.link import Link, key_of
from warmchat.store.words import words_of

WORDS = "w:"  # and a message's id name a field of the session's hash
SESSIONS_AT_ONCE, MESSAGES_AT_ONCE = 100, 32
PROGRESS = "unindexed-after"

LACKING = f"""
redis.call('HDEL', KEYS[1], 'bloom') -- format 2 had a Bloom filter of the session's words
local lacking = {{}}
for _, id in ipairs(redis.call('LRANGE', KEYS[2], 0, -1)) do
  if redis.call('HEXISTS', KEYS[1], '{WORDS}' .. id) == 0 then lacking[#lacking + 1] = id end
end
return lacking
"""
# A message that was erased meanwhile has its words already, and one that was deleted is gone.
ADD = f"""
if redis.call('EXISTS', KEYS[1]) == 1 then
  for id, words in pairs(cjson.decode(ARGV[1])) do
    if redis.call('HEXISTS', KEYS[2], id) == 1 then redis.call('HSETNX', KEYS[1], '{WORDS}' .. id, words) end
  end
end
"""


async def index_all(link: Link) -> None:
    by_age, progress = link.name("by-age"), link.name(PROGRESS)
    while True:
        async with link.reaching():
            if (reached := await link.redis.get(progress)) is None:
                return
            page = await link.redis.zrangebyscore(by_age, f"({reached}", "+inf", 0, SESSIONS_AT_ONCE, withscores=True)
            if not page:
                await link.redis.delete(progress, link.name("indexed-until"))  # the latter is format 2's
                return
            last = page[-1][1]
            tags = dict.fromkeys([*dict(page), *await link.redis.zrangebyscore(by_age, last, last)])
        for tag in tags:
            await _index(link, key_of(tag))
        async with link.reaching():
            await link.redis.set(progress, repr(last), xx=True)


async def _index(link: Link, key: SessionKey) -> None:
    session, messages, order = (link.name(part, key) for part in ("session", "messages", "order"))
    async with link.reaching():
        lacking = await link.redis.eval(LACKING, 2, session, order)
    for start in range(0, len(lacking), MESSAGES_AT_ONCE):
        ids = lacking[start : start + MESSAGES_AT_ONCE]
        async with link.reaching():
            bodies = await link.redis.hmget(messages, ids)
        words = await asyncio.to_thread(_words_of_bodies, bodies)
        async with link.reaching():
            await link.redis.eval(ADD, 2, session, messages, dump(words))


def _words_of_bodies(bodies: list[str | None]) -> dict[str, str]:
    messages = (intact(load_message, body) for body in bodies)
    return {message["id"]: words_of(message) for message in messages if message and not is_running(message)}
