"""Adds the words of messages that were stored without them: before format 2, or by an older replica that still ran.

A key records how far it has come, in the order of the sessions' last use. So it goes on after a kill, and a later
start looks only at the sessions that have been used since.
"""

import asyncio

from warmchat.protocol.messages import is_running
from warmchat.store import bloom
from warmchat.store.documents import dump, intact, load_message
from warmchat.store.interface import SessionKey
from warmchat.store.redis.link import Link, key_of, script
from warmchat.store.words import Words, words_of

WORDS = "w:"  # and a message's id: a field of the session's hash, so that any version deletes it with the session
SESSIONS_AT_ONCE, MESSAGES_AT_ONCE = 100, 32
CLOCK_SLACK_SECONDS = 3600  # replicas' clocks differ, and a session keeps the time at which its turn began

LACKING = f"""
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
  add_to_bloom(KEYS[1], ARGV[2])
end
"""


async def index_all(link: Link) -> None:
    by_age, progress = link.name("by-age"), link.name("indexed-until")
    async with link.reaching():
        reached = float(await link.redis.get(progress) or 0) - CLOCK_SLACK_SECONDS
    while True:
        async with link.reaching():
            page = await link.redis.zrangebyscore(by_age, f"({reached!r}", "+inf", 0, SESSIONS_AT_ONCE, withscores=True)
            if not page:
                return
            reached = page[-1][1]
            tags = dict.fromkeys([*dict(page), *await link.redis.zrangebyscore(by_age, reached, reached)])
        for tag in tags:
            await _index(link, key_of(tag))
        async with link.reaching():
            await link.redis.set(progress, repr(reached))


async def _index(link: Link, key: SessionKey) -> None:
    session, messages, order = (link.name(part, key) for part in ("session", "messages", "order"))
    async with link.reaching():
        lacking = await link.redis.eval(LACKING, 2, session, order)
    for start in range(0, len(lacking), MESSAGES_AT_ONCE):
        ids = lacking[start : start + MESSAGES_AT_ONCE]
        async with link.reaching():
            bodies = await link.redis.hmget(messages, ids)
        words = await asyncio.to_thread(_words_of_bodies, bodies)
        arguments = dump(words.by_message), bloom.as_hex(words.bloom)
        async with link.reaching():
            await link.redis.eval(script("bloom") + ADD, 2, session, messages, *arguments)


def _words_of_bodies(bodies: list[str | None]) -> Words:
    messages = (intact(load_message, body) for body in bodies)
    return words_of(message for message in messages if message and not is_running(message))
