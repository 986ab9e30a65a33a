"""The connection to Redis, and the names of our keys there. One session's keys share a hash tag."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib import resources
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from redis import RedisError, ResponseError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from warmchat.errors import StartupError, first_line
from warmchat.store.interface import SessionKey, StoreUnavailable

TIMEOUT_SECONDS = 5


def tag_of(key: SessionKey) -> str:
    return f"{quote(key.owner, safe='')}/{key.id}"


def key_of(tag: str) -> SessionKey:
    return SessionKey(*map(unquote, tag.split("/")))


def script(*names: str) -> str:
    return "".join(resources.files(__package__).joinpath(f"{name}.lua").read_text() for name in names)


class Link:
    def __init__(self, url: str, prefix: str) -> None:
        """Does not connect."""
        try:
            if (parts := urlsplit(url)).scheme != "unix" and url.count("@") > parts.netloc.count("@"):
                raise ValueError("part of the password would be taken for the host, and logged")
            # Every write is idempotent, so one quick retry can replace a connection that a restart has closed.
            pool = BlockingConnectionPool.from_url(
                url,
                decode_responses=True,
                encoding_errors="surrogateescape",
                protocol=2,
                socket_timeout=None,
                retry=Retry(NoBackoff(), 1),
            )
            pool.make_connection()  # fails now, not at first use, if the URL has an unknown query parameter
        except (ValueError, TypeError, RedisError):
            raise StartupError(
                "--redis-url: expected a URL such as redis://127.0.0.1:6379/0, with any password percent-encoded"
            ) from None
        options = pool.connection_kwargs
        place = options.get("path") or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        self.description = f"Redis, {place}"
        self.redis: Any = Redis.from_pool(pool)
        self._prefix = prefix
        self.feed = f"feed-{options.get('db', 0)}"  # ends a session's channel. Redis shares channels between databases.

    def name(self, part: str, key: SessionKey | None = None) -> str:
        return f"{self._prefix}:{{{tag_of(key)}}}:{part}" if key else f"{self._prefix}:{part}"

    def by_owner(self, owner: str) -> str:
        return self.name(f"by-owner:{quote(owner, safe='')}")

    def channel(self, key: SessionKey) -> str:
        return self.name(self.feed, key)

    async def info(self, section: str) -> dict[str, Any]:
        """Empty if this user may not run INFO."""
        try:
            return dict(await self.redis.info(section))
        except ResponseError:
            return {}

    @asynccontextmanager
    async def reaching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                yield
        except TimeoutError:
            raise StoreUnavailable(f"{self.description}: no answer in {TIMEOUT_SECONDS} s") from None
        except (RedisError, OSError) as error:
            # A pipeline's error quotes the failed command, which contains user text and must not be logged.
            cause = first_line(error).rpartition("of pipeline caused error: ")[2]
            raise StoreUnavailable(f"{self.description}: {cause}") from None
