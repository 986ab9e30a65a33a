"""A session that is open in this process: what is asked of it, what it hears of others, and when it is put away."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.errors import Close, Refusal
from warmchat.protocol.frames import Prepare, Send
from warmchat.sessions.admission import Admission
from warmchat.sessions.log import RETRY_SECONDS, SessionLog, Superseded
from warmchat.sessions.ownership import Ownership
from warmchat.sessions.read_ahead import ReadAhead
from warmchat.sessions.services import Services
from warmchat.sessions.sockets import CHANGED, Sockets, Subscriber
from warmchat.sessions.tasks import retrieve_exception
from warmchat.store.interface import Event, Hold, SessionKey, Signal, StoreUnavailable

Result = TypeVar("Result")

SETTLE_SECONDS = 60.0  # after this long at rest the log is cut to its last event, and the session leaves memory
WRITE_TRIES = 8  # against other servers that write first


class Session:
    def __init__(self, key: SessionKey, services: Services, on_unused: Callable[["Session"], None]) -> None:
        self.key, self._services, self._on_unused = key, services, on_unused
        self._sockets = sockets = Sockets()
        self._log = SessionLog(key, services.store, services.journal, sockets.publish, sockets.close)
        self.tokenizer_cache = TokenizerCache()
        self._read_ahead = ReadAhead(services, self._log, self.tokenizer_cache)
        self._lock = asyncio.Lock()  # held by whatever may start or stop a turn, or reload the log
        self._ownership = Ownership(services, self._log, sockets, self._lock, self._carry_on)
        self._users = 0
        self._following = self._repairing = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def lease(self) -> Hold | None:
        return self._log.hold

    @property
    def is_generating(self) -> bool:
        return self._ownership.is_here

    def hold(self) -> None:
        """Keep the session in memory until `release`."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._plan()

    async def attach(self, subscriber: Subscriber, cursor: str | None) -> None:
        async with self._lock:
            # The client may have come from a server whose last events are still on their way to this one.
            await self._refresh(afresh=cursor is not None and self._log.since(cursor) is None)
            self._sockets.add(subscriber, self._log, cursor)
            self._read_ahead.set_attached(True)
            self._plan()

    def detach(self, subscriber: Subscriber) -> None:
        self._sockets.discard(subscriber)
        if not self._sockets:
            self._read_ahead.set_attached(False)

    def prepare(self, subscriber: Subscriber, frame: Prepare) -> None:
        if not subscriber.dismissed:
            self._read_ahead.prepare(frame, subscriber.push)

    async def send(self, subscriber: Subscriber, send: Send) -> None:
        """Start a turn, or raise `Refusal` or `StoreUnavailable`."""
        admission = Admission(self._services.settings, self._services.generator, self._log, send)

        async def accept() -> None:
            if not subscriber.dismissed:  # or else the session it wrote to is gone, or is not as it thought
                await self._accept(subscriber, admission, send)

        await self._write(accept)

    async def read(self, *, afresh: bool = False) -> SessionLog:
        """Its state, which the caller must leave as it is. Only `afresh` is sure to have other servers' last writes."""
        async with self._lock:
            await self._refresh(afresh=afresh)
            return self._log

    async def amend(self, change: Callable[[SessionLog], Awaitable[Result]]) -> Result:
        """Let `change` write while no turn runs. It is called again if another server has written first."""

        async def at_rest() -> Result:
            if self._log.running_turn:
                raise Refusal("busy", "a reply is running in this conversation")
            return await change(self._log)

        return await self._write(at_rest)

    async def cancel(self, turn: str) -> None:
        if self._log.in_doubt and not self._ownership.is_here:
            await self.read()
        await self._ownership.cancel(turn)

    async def delete(self, unused_since: float | None = None, at: int | None = None) -> bool:
        """Only if it has been `unused_since` that time, or its last event is still `at`, where those are given."""
        async with self._lock:
            if unused_since is not None:
                stored = await self._services.store.load(self.key)
                if stored and stored.meta.updated >= unused_since:
                    return False
                at = stored.events[-1].seq if stored else 0
            if at is not None and self._ownership.is_here:
                return False
            await self._drop_cached()  # first, as the store may carry out a deletion that it never confirms
            try:
                deleted = await self._services.store.delete(self.key, at)
            except StoreUnavailable:
                self._log.doubt()
                raise
            if at is not None and not deleted:
                self._log.doubt()
                self._read_ahead.set_attached(bool(self._sockets))
                return False
            if deleted or self._log.seq:
                self._sockets.close(Close.DELETED, "the session was deleted")
            self._log.reset(None)
            self._read_ahead.set_attached(bool(self._sockets))
            return deleted

    async def suspend(self) -> None:
        self._sockets.close(Close.RESTARTING, "the server is restarting")
        await self._ownership.suspend()

    async def _write(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        async def persist() -> Result:
            async with self._lock:
                for _ in range(WRITE_TRIES):
                    await self._refresh()
                    with suppress(Superseded):
                        return await attempt()
                raise StoreUnavailable(CHANGED)

        self.hold()
        writing = self._services.tasks.spawn(persist())
        writing.add_done_callback(lambda _: self.release())
        writing.add_done_callback(retrieve_exception)  # its caller may be gone
        # A caller that leaves now must not leave a reply interrupted for nothing, or a turn started and not run.
        return await asyncio.shield(writing)

    async def _accept(self, subscriber: Subscriber, admission: Admission, send: Send) -> None:
        admission.refuse_repeat()
        if self._log.paused:
            raise StoreUnavailable("the running reply is waiting for the store")
        with self._services.quota.turn(self.key):
            running = self._log.running_turn
            draft = await admission.draft(self.tokenizer_cache)
            if self._log.running_turn not in (None, running) or (self._log.in_doubt and not self._ownership.is_here):
                raise Superseded  # another server has started a turn meanwhile, which may be this very one
            if self._log.running_turn and not (send.interrupt or self._ownership.is_cancelled):
                raise Refusal("busy", "a reply is running: cancel it, or send with interrupt: true")
            if running or self._ownership.is_here:
                await self._ownership.interrupt()
            if running and not self._log.stale:
                admission.refuse_repeat()
                draft = await admission.draft(
                    self.tokenizer_cache, admitted=True
                )  # the reply before it has its final text now
            if self._log.stale or self._log.running_turn or subscriber.dismissed:
                raise Superseded
            self._read_ahead.stop(send.options)
            await admission.commit(draft)
            if job := draft.job:
                self._ownership.run(lambda turn: turn.generate(job, subscriber.deliver))
            else:
                self._read_ahead.resume()

    async def _refresh(self, *, afresh: bool = False) -> None:
        self._log.stale |= afresh and not self._ownership.is_here
        if not self._following:
            await self._log.reload()
            await self._services.store.subscribe(self.key, self._log.seq, self._on_notice)
            self._following = True
        await self._ownership.catch_up()

    async def _drop_cached(self) -> None:
        self._read_ahead.set_attached(False)
        await self._ownership.abandon()
        self.tokenizer_cache.clear()
        await self._services.forget(self.key)

    async def _follow_deletion(self) -> None:
        """Another server has deleted the session, unless it has been made again since."""
        async with self._lock:
            if self._log.stale:
                await self._drop_cached()

    def _on_notice(self, notice: Event | Signal) -> None:
        if isinstance(notice, Event):
            if self._log.follow(notice):
                self._ownership.lose()
                if self._log.in_doubt or notice.frame["type"] != "delta":
                    self._ownership.nudge()
                    self._carry_on()
        elif notice.kind == "cancel":
            self._ownership.cancel_own(notice.turn)
        elif notice.kind == "present":
            self._plan()
        elif notice.kind == "released":
            self._ownership.nudge()
        elif notice.kind == "missed":
            if not self._ownership.is_here:  # whose writes will tell
                self._log.doubt()
                self._plan()
        else:
            self._log.doubt()
            self._sockets.close(Close.DELETED, "the session was deleted")
            self._services.tasks.spawn(self._follow_deletion())

    def _carry_on(self) -> None:
        self._read_ahead.resume()
        self._plan()

    def _plan(self) -> None:
        """See to whatever should happen next if nothing else does."""
        if self._services.stopping:
            return
        self._ownership.watch()
        if self._ownership.is_here:
            self._restart_timer(self._services.settings.detach_timeout, self._cancel_if_detached)
            return
        if self._log.in_doubt and self._sockets and not self._repairing:
            self._repairing = True
            self._services.tasks.spawn(self._repair())
        self._restart_timer(SETTLE_SECONDS if self._log.seq else 0, self._settle)

    def _restart_timer(self, seconds: float, action: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._services.tasks.spawn(action()))

    async def _repair(self) -> None:
        """The sockets that stay attached must learn what the store holds, as soon as it can be asked."""
        try:
            while self._log.in_doubt and self._sockets and not self._ownership.is_here:
                try:
                    await self.read()
                except StoreUnavailable:
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._repairing = False
        self._carry_on()

    async def _cancel_if_detached(self) -> None:
        if not self._sockets:
            self._ownership.cancel_own(self._log.running_turn)

    async def _settle(self) -> None:
        async with self._lock:
            if len(self._log.events) > 1 and not (self._log.stale or self._log.running_turn):
                try:
                    await self._log.write(keep_from=self._log.seq)
                except (StoreUnavailable, Superseded):
                    self._plan()
        if not (self._users or self._ownership.is_here or self._ownership.is_watching):
            self._on_unused(self)
            await self._services.store.unsubscribe(self.key, self._on_notice)
