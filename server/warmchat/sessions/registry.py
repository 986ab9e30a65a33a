"""All of a server's sessions: those open in this process, and the stored ones behind them."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from warmchat.sessions.services import Services
from warmchat.sessions.session import Session
from warmchat.store.interface import Erasure, SessionDamaged, SessionKey, Signal, StoreUnavailable

log = logging.getLogger(__name__)

SWEEP_BATCH = 200
STOP_SECONDS = 2.0
FLUSH_SECONDS = 1.0  # how long a shutdown waits for KV to reach the disk, where the next server may find it
RENEWALS_PER_LEASE = 4
ORPHAN_SECONDS = 0.5


class Sessions:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._open: dict[SessionKey, Session] = {}
        services.tasks.spawn(self._complete_index())
        services.tasks.spawn(self._listen_for_erasures())
        if ttl := services.settings.session_ttl:
            services.tasks.spawn(self._expire(ttl))

    @contextmanager
    def use(self, key: SessionKey) -> Iterator[Session]:
        if key not in self._open:
            self._open[key] = Session(key, self._services, self._evict)
        session = self._open[key]
        session.hold()
        try:
            yield session
        finally:
            session.release()

    async def delete(self, key: SessionKey) -> bool:
        with self.use(key) as session:
            deleted = await session.delete()
        await self._services.finish_erasures(Erasure(key))  # even if not, as this may be the retry of one that failed
        return deleted

    async def delete_identity(self, owner: str) -> int:
        """Delete all that an identity has stored, and return the number of its sessions. It can be repeated."""
        services, erasure = self._services, Erasure.of_identity(owner)
        count = await self._delete_all(owner)
        await asyncio.gather(self._disconnect(owner), services.store.announce(erasure))
        count += await self._delete_all(owner)  # those that its sockets created before they were closed
        await services.store.delete_usage(owner)
        await services.store.scrub([erasure])
        return count

    def open(self) -> None:
        """The model has loaded, so turns can run."""
        for work in (self._renew_leases(), self._adopt_orphans()):
            self._services.tasks.spawn(work)

    async def close(self) -> None:
        """Stop the running turns and release their leases, so that the next server can resume them at once."""
        services = self._services
        services.stopping = True
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_SECONDS):
                await asyncio.gather(*(session.suspend() for session in self._open.values()))
                await services.journal.drain()
        await services.tasks.stop()
        closing = asyncio.create_task(services.models.close())
        await asyncio.wait([closing], timeout=FLUSH_SECONDS)
        with suppress(TimeoutError, StoreUnavailable):
            async with asyncio.timeout(STOP_SECONDS):
                await services.store.leases.release([hold for each in self._open.values() if (hold := each.lease)])
        await closing

    async def _delete_all(self, owner: str) -> int:
        count, keys = 0, await self._services.store.session_keys(owner)
        for start in range(0, len(keys), SWEEP_BATCH):
            for key in (batch := keys[start : start + SWEEP_BATCH]):
                with self.use(key) as session:
                    count += await session.delete()
            await self._services.finish_erasures(*map(Erasure, batch))
        return count

    async def _disconnect(self, owner: str) -> None:
        """Close an identity's sockets here and drop its cached text, also for sessions that have stored nothing yet.

        It deletes nothing, as a replica that was cut off calls it late, when the identity may have new sessions.
        """
        services = self._services
        await services.erasure_watchers.notify(Erasure.of_identity(owner))
        services.forget_requests(owner)

        async def close(key: SessionKey) -> None:
            with self.use(key) as session:
                with suppress(StoreUnavailable):  # this server's sockets get the signal even then
                    await services.store.signal(key, Signal("deleted"))
                await session.on_remote_erasure(Erasure(key))

        await asyncio.gather(*(close(key) for key in self._open if key.owner == owner))

    async def _complete_index(self) -> None:
        while True:
            with suppress(StoreUnavailable):
                return await self._services.store.complete_index()
            await asyncio.sleep(ORPHAN_SECONDS)

    async def _renew_leases(self) -> None:
        services = self._services
        while True:
            await asyncio.sleep(services.settings.lease / RENEWALS_PER_LEASE)
            holds = [hold for each in self._open.values() if each.is_generating and (hold := each.lease)]
            # If the engine is stuck, let the leases expire for another server.
            if holds and services.models.healthy:
                with suppress(StoreUnavailable):
                    await services.store.leases.renew(holds)

    async def _adopt_orphans(self) -> None:
        """Resume a dead server's replies, even if no socket reconnects for them."""
        services = self._services
        while True:
            keys = []
            with suppress(StoreUnavailable):
                keys = await services.store.leases.orphans() if services.models.healthy else []
                await asyncio.gather(*map(self._adopt, keys))
            interval = min(ORPHAN_SECONDS, services.settings.lease / RENEWALS_PER_LEASE)
            await asyncio.sleep(interval / 10 if keys else interval)

    async def _adopt(self, key: SessionKey) -> None:
        leases = self._services.store.leases
        try:
            if not await leases.left(key):
                with self.use(key) as session:
                    if not (await session.read(afresh=True)).running_turn:
                        await leases.dismiss(key)
        except SessionDamaged:
            with suppress(StoreUnavailable):
                await leases.dismiss(key)
        except StoreUnavailable:
            pass
        except Exception:
            log.exception("Taking over a reply failed", extra={"session": key.id})

    async def _listen_for_erasures(self) -> None:
        async def forget(erasure: Erasure) -> None:
            if erasure.is_of_identity:
                await self._disconnect(erasure.key.owner)
                return
            with self.use(erasure.key) as session:
                await session.on_remote_erasure(erasure)

        while True:
            with suppress(StoreUnavailable):
                return await self._services.store.on_erasure(forget)
            await asyncio.sleep(ORPHAN_SECONDS)

    def _evict(self, session: Session) -> None:
        if self._open.get(session.key) is session:
            del self._open[session.key]

    async def _expire(self, ttl: float) -> None:
        while True:
            deleted, cutoff = [], time.time() - ttl
            try:
                for key in await self._services.store.unused_since(cutoff, SWEEP_BATCH):
                    with self.use(key) as session:
                        if await session.delete(unused_since=cutoff):
                            deleted.append(Erasure(key))
                if deleted:
                    await self._services.finish_erasures(*deleted)
            except StoreUnavailable as error:
                log.warning("Could not delete expired sessions: %s", error)
            if not deleted:
                await asyncio.sleep(min(60.0, ttl / 4))
