"""A session's running turn, wherever it runs: here under our lease, or on another server, which may die."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.sessions.log import RETRY_SECONDS, SessionLog, Superseded
from warmchat.sessions.services import Services
from warmchat.sessions.sockets import Sockets
from warmchat.sessions.turn import Turn
from warmchat.store.interface import Signal, StoreUnavailable

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0  # between looks at another server's lease
INTERRUPT_SECONDS = 30.0  # the most that one step of a slow model is waited for


class Ownership:
    def __init__(
        self,
        services: Services,
        session_log: SessionLog,
        sockets: Sockets,
        lock: asyncio.Lock,
        changed: Callable[[], None],
    ) -> None:
        """`changed` is called when a turn starts or stops running here."""
        self._services, self._log, self._sockets, self._lock, self._changed = (
            services,
            session_log,
            sockets,
            lock,
            changed,
        )
        self._own: tuple[Turn, asyncio.Task[None]] | None = None
        self._unwanted: str | None = None  # the last turn that was cancelled through this server
        self._lost: str | None = None  # the last turn that we lost without dying, which is no fault of its own
        self._watcher: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    @property
    def is_here(self) -> bool:
        return self._own is not None

    @property
    def is_cancelled(self) -> bool:
        return self._own[0].cancelled if self._own else self._unwanted == self._log.running_turn

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None and not self._watcher.done()

    def run(self, work: Callable[[Turn], Awaitable[None]]) -> None:
        turn = Turn(self._services.generator, self._services.quarantine, self._log, self._sockets.publish)
        held = ExitStack()
        held.enter_context(self._services.quota.turn(self._log.key, accepted=True))
        if turn.key == self._unwanted or turn.was_cancelled:
            turn.cancel()

        async def run() -> None:
            try:
                await work(turn)
            except Superseded:
                log.warning("A reply's lease was lost", extra=turn.labels)
                self._lost = turn.key
            except Exception:
                log.exception("A turn broke off", extra=turn.labels)
                self._log.doubt()
                self._sockets.close()

        def finish(_: object) -> None:
            turn.cancel()
            held.close()
            self._own = None
            self._changed()

        self._own = (turn, self._services.tasks.spawn(run()))
        self._own[1].add_done_callback(finish)
        self._changed()

    async def catch_up(self) -> None:
        """Reload the log if need be, and carry on a turn whose lease has run out. The caller holds the lock."""
        if self._own:
            return
        if self._log.stale:
            await self._log.reload()
        if self._log.running_turn and not self._services.stopping and not await self._lease_left():
            await self._log.reload()  # the turn's record can change without an event
            if self._log.running_turn and not self._log.stale:
                with suppress(Superseded):  # another server was quicker
                    await self._log.write()
                    self.run(lambda turn: turn.recover(TokenizerCache(), blameless=turn.key == self._lost))

    def watch(self) -> None:
        """Keep an eye on a turn that runs elsewhere, for as long as anyone here cares about it."""
        if self._is_awaited() and not self.is_watching:
            self._watcher = self._services.tasks.spawn(self._watch())
            self._watcher.add_done_callback(lambda _: self._changed())

    def nudge(self) -> None:
        """The other server's turn may have ended, or been given up."""
        self._news.set()

    def cancel_own(self, key: str | None) -> None:
        if self._own and self._own[0].key == key:
            self._unwanted = key
            self._own[0].cancel()

    async def cancel(self, key: str) -> None:
        self.cancel_own(key)
        if not self._own and self._log.running_turn == key:
            self._unwanted = key  # the watch repeats it, as a signal can be lost
            await self._services.store.signal(self._log.key, Signal("cancel", key))

    async def interrupt(self) -> None:
        """End the running turn, and catch up. The caller holds the lock."""
        key, deadline = self._log.running_turn, time.monotonic() + INTERRUPT_SECONDS
        while self._own or (key and self._log.running_turn == key):
            if (left := deadline - time.monotonic()) <= 0:
                raise StoreUnavailable("the running reply could not be ended")
            self._news.clear()
            await self.cancel(key or "")
            if self._own:
                await asyncio.wait([self._own[1]], timeout=left)
            else:
                await self._wait_for_news(RETRY_SECONDS)
            await self.catch_up()

    def lose(self) -> None:
        """Another server has written, so the next write of our own turn would fail."""
        if self._own:
            self._lost = self._own[0].key
            self._own[1].cancel()

    async def abandon(self) -> None:
        if self._own:
            self._own[1].cancel()
            await asyncio.wait([self._own[1]])

    async def suspend(self) -> None:
        """The server is stopping cleanly, so its turn is under no suspicion when the next one carries it on."""
        if not self._own:
            return
        changes = {"recovered_at": None, "cancelled": self.is_cancelled}
        await self.abandon()
        with suppress(StoreUnavailable, Superseded):
            if self._log.stale:  # it was stopped in the middle of a write
                await self._log.reload()
            if (meta := self._log.meta) and meta.running and meta.running != meta.running | changes:
                await self._log.write(meta=replace(meta, running=meta.running | changes))

    def _is_awaited(self) -> bool:
        key = self._log.running_turn
        is_wanted = self._sockets or key == self._unwanted
        return bool(key and not self._own and is_wanted and not self._services.stopping)

    async def _lease_left(self) -> float:
        return await self._services.store.leases.left(self._log.key)

    async def _watch(self) -> None:
        while self._is_awaited():
            self._news.clear()
            left = 0.0
            with suppress(StoreUnavailable):
                if not (left := await self._lease_left()):
                    async with self._lock:
                        await self.catch_up()
                elif key := self._log.running_turn:
                    wish = Signal("cancel", key) if key == self._unwanted else Signal("present")
                    await self._services.store.signal(self._log.key, wish)
            if self._is_awaited():
                most = min(WATCH_SECONDS, self._services.settings.detach_timeout / 3)
                await self._wait_for_news(min(left or RETRY_SECONDS, most))

    async def _wait_for_news(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._news.wait()
