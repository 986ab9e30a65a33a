"""Has Redis write its append-only file and its snapshot again, as both keep removed text until then."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from redis import ResponseError

from warmchat.store.interface import Erasure, StoreUnavailable
from warmchat.store.redis.link import Link, tag_of
from warmchat.store.scrubber import Scrubber

log = logging.getLogger(__name__)

WAIT_SECONDS = 5.0  # the longest that a deletion waits
# A Redis whose files take longer than that to write is given this many times as long between two rewrites.
REST_FACTOR = 10
POLL_SECONDS = 0.02
SLOW_LOG_ENTRIES = 1024


class RedisFiles:
    def __init__(self, link: Link) -> None:
        self._link, self._scrubber = link, Scrubber(self._rewrite)
        self._rewrite_seconds = 0  # how long the last rewrite took
        self._tags: set[str] = set()  # of the sessions that have lost text since the last scrub
        self._has_warned = False

    async def scrub(self, erasures: Sequence[Erasure]) -> None:
        self._tags.update(f"{{{tag_of(erasure.key)}}}" for erasure in erasures)
        await self._scrubber.wait(WAIT_SECONDS if self._rewrite_seconds < WAIT_SECONDS else 0)

    async def close(self) -> None:
        await self._scrubber.close()

    async def _rewrite(self) -> None:
        await self._clear_slow_log()
        state = await self._once_idle()
        if state.get("aof_enabled"):
            await self._run("BGREWRITEAOF", "aof_last_bgrewrite_status")
        if await self._may_have_snapshot(state):
            await self._run("BGSAVE", "rdb_last_bgsave_status")
        state = await self._once_idle()
        self._rewrite_seconds = sum(
            max(0, state.get(name, 0)) for name in ("aof_last_rewrite_time_sec", "rdb_last_bgsave_time_sec")
        )
        if self._rewrite_seconds >= WAIT_SECONDS:
            await asyncio.sleep(REST_FACTOR * self._rewrite_seconds)

    async def _clear_slow_log(self) -> None:
        """It keeps the start of each argument of a slow command, and can only be cleared whole."""
        tags = set(self._tags)
        async with self._link.reaching():
            with suppress(ResponseError):  # the command is not allowed
                entries = str(await self._link.redis.execute_command("SLOWLOG", "GET", SLOW_LOG_ENTRIES))
                if any(tag in entries for tag in tags):
                    await self._link.redis.slowlog_reset()
        self._tags -= tags

    async def _may_have_snapshot(self, state: dict[str, Any]) -> bool:
        if state.get("rdb_saves") or state.get("rdb_last_bgsave_time_sec", -1) >= 0:
            return True
        async with self._link.reaching():
            with suppress(ResponseError):
                return bool((await self._link.redis.config_get("save")).get("save"))
        return False

    async def _once_idle(self) -> dict[str, Any]:
        """Redis's state, once it is writing neither file. A rewrite that began earlier may have the removed text."""
        while True:
            async with self._link.reaching():
                state = await self._link.info("persistence")
            if not any(map(state.get, ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress"))):
                return state
            await asyncio.sleep(POLL_SECONDS)

    async def _run(self, command: str, status: str) -> None:
        async with self._link.reaching():
            try:
                await self._link.redis.execute_command(command)
            except ResponseError as error:
                if "in progress" in str(error) or "child process" in str(error):
                    raise  # another server has just asked, so try again
                self._warn_once(command, str(error))
                return
        if (await self._once_idle()).get(status) != "ok":
            self._warn_once(command, "it failed, and Redis's log has the cause")
            raise StoreUnavailable(f"{self._link.description}: {command} failed")

    def _warn_once(self, command: str, cause: str) -> None:
        if not self._has_warned:
            log.error("Redis's files keep deleted text until %s works: %s", command, cause)
        self._has_warned = True
