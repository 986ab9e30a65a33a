"""All of a server's sessions: those open in this process, and the stored ones behind them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmchat.sessions.services import Services
from warmchat.sessions.session import Session
from warmchat.store.interface import SessionKey, StoreUnavailable

log = logging.getLogger(__name__)

SWEEP_BATCH = 200
STOP_SECONDS = 2.0


class Sessions:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._open: dict[SessionKey, Session] = {}
        if ttl := services.settings.session_ttl:
            services.spawn(self._expire(ttl))

    @contextmanager
    def use(self, key: SessionKey) -> Iterator[Session]:
        if key not in self._open:
            self._open[key] = Session(key, self._services, self._put_away)
        session = self._open[key]
        session.hold()
        try:
            yield session
        finally:
            session.release()

    async def delete(self, key: SessionKey, unused_since: float | None = None) -> bool:
        with self.use(key) as session:
            return await session.delete(unused_since)

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*(session.suspend() for session in self._open.values()))
                await self._services.journal.drain()
        await self._services.stop()

    def _put_away(self, session: Session) -> None:
        if self._open.get(session.key) is session:
            del self._open[session.key]

    async def _expire(self, ttl: float) -> None:
        while True:
            deleted, cutoff = [], time.time() - ttl
            try:
                for key in await self._services.store.unused_since(cutoff, SWEEP_BATCH):
                    deleted.append(await self.delete(key, cutoff))
            except StoreUnavailable as error:
                log.warning("Could not delete expired sessions: %s", error)
            if not any(deleted):
                await asyncio.sleep(min(60.0, ttl / 4))
