"""The engines of `--engine`, and which of them a conversation goes to."""

import asyncio
import hashlib
import time

from warmchat.cache.types import NO_SESSION
from warmchat.errors import StartupError
from warmchat.serving.outside.dialect import Dialect
from warmchat.serving.outside.link import Link, Unavailable
from warmchat.serving.outside.server import RETRY_SECONDS, EngineServer, Needs
from warmchat.serving.outside.slots import Conversation


class EnginePool:
    """Use it on the outside engine's event loop."""

    def __init__(self, urls: list[str], key: str | None, needs: Needs, patience: float) -> None:
        """`patience` is how many seconds anything waits for an engine."""
        self.servers = [EngineServer(Link(url, key), needs) for url in dict.fromkeys(urls)]
        self.patience, self._needs = patience, needs
        self._watchers: list[asyncio.Task[None]] = []

    async def start(self, context: int | None) -> tuple[Dialect, int]:
        """Wait until an engine is up; the others may join later. Returns its kind, and the context to serve."""
        deadline, needs = time.monotonic() + self.patience, self._needs
        needs.context = context or 0
        while not needs.like:
            for server in self.servers:
                await self._try_first(server)
            if not needs.like:
                if time.monotonic() >= deadline:
                    first = self.servers[0]
                    raise StartupError(
                        f"--engine {first.link.url}: {first.problem}, after {self.patience:g} s (--engine-wait)"
                    )
                await asyncio.sleep(RETRY_SECONDS)
        needs.context = context or min(server.dialect.context for server in self.servers if server.dialect)
        self._watchers = [asyncio.create_task(server.watch()) for server in self.servers]
        return needs.like, needs.context

    def choose(self, conversation: Conversation) -> EngineServer:
        """Where it last ran. A new session's is given by a hash, so that replicas agree. Raises `Unavailable`."""
        if not (up := [server for server in self.servers if server.dialect]):
            raise Unavailable(self.servers[0].problem)

        def rank(server: EngineServer) -> tuple[int, int, bytes]:
            idleness = -server.slots.busy if conversation.session == NO_SESSION else 0
            lot = hashlib.sha256(f"{conversation.session} {server.link.url}".encode()).digest()
            return server.slots.claim_on(conversation), idleness, lot

        return up[0] if len(up) == 1 else max(up, key=rank)

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        for server in self.servers:
            await server.link.close()

    async def _try_first(self, server: EngineServer) -> None:
        try:
            await server.connect()
        except Unavailable as error:
            server.problem = str(error)
        except StartupError as error:
            raise StartupError(f"--engine {server.link.url}: {error}") from None
        self._needs.like = self._needs.like or server.dialect
