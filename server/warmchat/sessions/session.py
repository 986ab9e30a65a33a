"""A session that is open in this process: its sockets, its one running turn, and when it is put away."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from warmchat.generation.encoder import Memo
from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Close, Refusal
from warmchat.protocol.frames import Prepare, Send
from warmchat.sessions.intake import Intake
from warmchat.sessions.log import RETRY_SECONDS, SessionLog, Superseded, frame_of
from warmchat.sessions.lookahead import Lookahead
from warmchat.sessions.services import Services
from warmchat.sessions.turn import Turn
from warmchat.store.interface import Event, SessionKey, Signal, StoreUnavailable

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SETTLE_SECONDS = 60.0  # after this long at rest the log is cut to its last event, and the session leaves memory
INTERRUPT_SECONDS = 30.0  # the most that one step of a slow model is waited for
AMEND_TRIES = 8
CHANGED = "the stored session has changed"


class Subscriber(Protocol):
    @property
    def dismissed(self) -> bool:
        """Whether `close` has been called."""

    def greet(self, ready: Frame, missed: Iterable[Frame]) -> None:
        """Called once, before any `push`."""

    def push(self, frame: Frame) -> None: ...

    def deliver(self, frames: Iterable[Frame]) -> asyncio.Future[None]:
        """Send large frames at the reader's pace. The result is set once they have gone, or the socket has."""

    def close(self, code: Close, reason: str) -> None: ...


class Session:
    def __init__(self, key: SessionKey, services: Services, on_unused: Callable[["Session"], None]) -> None:
        self.key, self._services, self._on_unused = key, services, on_unused
        self._log = SessionLog(key, services.journal, self._publish)
        self.memo = Memo()
        self._lookahead = Lookahead(services, self._log, self.memo)
        self._subscribers: set[Subscriber] = set()
        self._lock = asyncio.Lock()  # held by whatever may start or stop a turn, or reload the log
        self._users = 0
        self._following = False
        self._turn: tuple[Turn, asyncio.Task[None]] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def hold(self) -> None:
        """Keep the session in memory until `release`."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._set_timer()

    async def attach(self, subscriber: Subscriber, cursor: str | None) -> None:
        async with self._lock:
            await self._refresh()
            session_log, missed = self._log, self._log.since(cursor)
            ready: Frame = {"type": "ready", "session": self.key.id, "resumed": missed is not None}
            if missed is None:
                transcript = session_log.transcript
                ready |= {"seq": session_log.seq, "cursor": session_log.cursor}
                ready |= {"head": transcript.head, "messages": list(transcript.messages.values())}
            else:
                ready |= {"seq": session_log.seq - len(missed), "cursor": cursor}
            subscriber.greet(ready, map(frame_of, missed or ()))
            self._subscribers.add(subscriber)
            self._lookahead.set_attached(True)
            self._set_timer()

    def detach(self, subscriber: Subscriber) -> None:
        self._subscribers.discard(subscriber)
        if not self._subscribers:
            self._lookahead.set_attached(False)

    def prepare(self, subscriber: Subscriber, frame: Prepare) -> None:
        if not subscriber.dismissed:
            self._lookahead.prepare(frame, subscriber.push)

    async def send(self, subscriber: Subscriber, send: Send) -> None:
        """Start a turn, or raise `Refusal` or `StoreUnavailable`."""
        self.hold()
        sending = self._services.spawn(self._send(subscriber, Intake(self._services, self._log, send), send))
        sending.add_done_callback(lambda _: self.release())
        # A socket that closes now must not leave a reply interrupted for nothing, or a turn started and not run.
        if refusal := await asyncio.shield(sending):
            raise refusal

    async def _send(self, subscriber: Subscriber, intake: Intake, send: Send) -> Exception | None:
        """Returns its refusal, as there may be nobody left to raise it to."""
        async with self._lock:
            try:
                await self._refresh()
                if not subscriber.dismissed:  # or else the session it wrote to is gone, or is not as it thought
                    await self._accept(subscriber, intake, send)
            except Superseded:
                return StoreUnavailable(CHANGED)
            except (Refusal, StoreUnavailable) as refusal:
                return refusal
        return None

    async def read(self, *, afresh: bool = False) -> SessionLog:
        """Its state, which the caller must leave as it is. Only `afresh` is sure to have other servers' last writes."""
        async with self._lock:
            self._log.stale |= afresh and not self._turn
            await self._refresh()
            return self._log

    async def amend(self, change: Callable[[SessionLog], Awaitable[Result]]) -> Result:
        """Let `change` write while no turn runs. It is called again if another server has written first."""
        self.hold()
        amending = self._services.spawn(self._amend(change))
        amending.add_done_callback(lambda _: self.release())
        amending.add_done_callback(lambda _: amending.cancelled() or amending.exception())  # its caller may be gone
        return await asyncio.shield(amending)

    async def _amend(self, change: Callable[[SessionLog], Awaitable[Result]]) -> Result:
        async with self._lock:
            for _ in range(AMEND_TRIES):
                await self._refresh()
                if self._log.running_turn:
                    raise Refusal("busy", "a reply is running in this conversation")
                with suppress(Superseded):
                    return await change(self._log)
            raise StoreUnavailable(CHANGED)

    async def cancel(self, turn: str) -> None:
        if self._turn:
            self._cancel_own(turn)
        elif self._log.running_turn == turn:
            await self._services.store.signal(self.key, Signal("cancel", turn))

    async def delete(self, unused_since: float | None = None) -> bool:
        async with self._lock:
            if unused_since is not None:
                stored = await self._services.store.load(self.key)
                if self._turn or (stored and stored.meta.updated >= unused_since):
                    return False
            await self._drop_cached()  # first, as the store may carry out a deletion that it never confirms
            try:
                deleted = await self._services.store.delete(self.key)
            except StoreUnavailable:
                self._log.stale = True
                raise
            if deleted or self._log.seq:
                self._close_sockets(Close.DELETED, "the session was deleted")
            self._log.reset(None)
            self._lookahead.set_attached(bool(self._subscribers))
            return deleted

    async def suspend(self) -> None:
        """The server is stopping cleanly, so a running turn is under no suspicion when the next one carries it on."""
        self._close_sockets(Close.RESTARTING, "the server is restarting")
        meta = self._log.meta
        await self._abandon_turn()
        if meta and meta.running and meta.running["recovered_at"] is not None:
            with suppress(StoreUnavailable, Superseded):
                await self._log.write(meta=replace(meta, running=meta.running | {"recovered_at": None}))

    async def _accept(self, subscriber: Subscriber, intake: Intake, send: Send) -> None:
        intake.refuse_repeat()
        if self._log.paused:
            raise StoreUnavailable("the running reply is waiting for the store")
        with self._services.quota.turn(self.key):
            was_running = self._turn is not None
            draft = await intake.draft(self.memo)
            if self._turn and self._log.running_turn:
                if not (send.interrupt or self._turn[0].cancelled):
                    raise Refusal("busy", "a reply is running: cancel it, or send with interrupt: true")
                self._turn[0].cancel()
            if self._turn:
                await asyncio.wait([self._turn[1]], timeout=INTERRUPT_SECONDS)
            if self._turn or self._log.stale:
                raise StoreUnavailable("the running reply could not be ended")
            if was_running:
                # The reply before it has its final text now.
                draft = await intake.draft(self.memo, admitted=True)
            self._lookahead.stop(send.options)
            await intake.commit(draft)
            if job := draft.job:
                self._run(lambda turn: turn.generate(job, subscriber.deliver))
            else:
                self._lookahead.resume()

    async def _refresh(self) -> None:
        """Catch up with the store, and carry on a reply that nobody here is running."""
        if self._turn:
            return
        if self._log.stale:
            cursor = self._log.cursor
            self._log.reset(await self._services.store.load(self.key))
            if self._log.cursor != cursor:
                self._close_sockets(Close.RESTARTING, CHANGED)
        if not self._following:
            await self._services.store.subscribe(self.key, self._log.seq, self._on_notice)
            self._following = True
        if self._log.running_turn and not self._log.stale:
            self._run(lambda turn: turn.recover(Memo()))

    def _run(self, work: Callable[[Turn], Awaitable[None]]) -> None:
        turn, held = Turn(self._services, self._log, self._publish), ExitStack()
        held.enter_context(self._services.quota.turn(self.key, accepted=True))

        async def run() -> None:
            try:
                await work(turn)
            except Exception as error:
                if not isinstance(error, Superseded):
                    log.exception("Turn %s broke off", turn.key)
                self._log.stale = True
                self._close_sockets(Close.RESTARTING, CHANGED)

        def finish(_: object) -> None:
            turn.cancel()
            held.close()
            self._turn = None
            self._lookahead.resume()
            self._set_timer()

        self._turn = (turn, self._services.spawn(run()))
        self._turn[1].add_done_callback(finish)
        self._set_timer()

    async def _drop_cached(self) -> None:
        self._lookahead.set_attached(False)
        await self._abandon_turn()
        self.memo.clear()
        await self._services.forget(self.key)

    async def _follow_deletion(self) -> None:
        """Another server has deleted the session, unless it has been made again since."""
        async with self._lock:
            if self._log.stale:
                await self._drop_cached()

    async def _abandon_turn(self) -> None:
        if self._turn:
            self._turn[1].cancel()
            await asyncio.wait([self._turn[1]])

    def _cancel_own(self, key: str) -> None:
        if self._turn and self._turn[0].key == key:
            self._turn[0].cancel()

    def _on_notice(self, notice: Event | Signal) -> None:
        if isinstance(notice, Event):
            if not self._log.follow(notice):
                self._close_sockets(Close.RESTARTING, CHANGED)
            elif self._log.stale and not self._turn:
                self._set_timer()
        elif notice.kind == "cancel":
            self._cancel_own(notice.turn)
        elif notice.kind == "present":
            self._set_timer()
        else:
            self._log.stale = True
            self._close_sockets(Close.DELETED, "the session was deleted")
            self._services.spawn(self._follow_deletion())

    def _publish(self, frame: Frame) -> None:
        for subscriber in self._subscribers:
            subscriber.push(frame)

    def _close_sockets(self, code: Close, reason: str) -> None:
        while self._subscribers:
            self._subscribers.pop().close(code, reason)

    async def _repair(self) -> None:
        """A write's outcome is unknown. The sockets that stay attached must learn it once the store is back."""
        with suppress(StoreUnavailable):
            async with self._lock:
                if self._subscribers:
                    await self._refresh()
        self._set_timer()

    def _set_timer(self) -> None:
        """There is one timer, for whatever should happen next if nothing else does."""
        if self._turn:
            self._restart_timer(self._services.settings.detach_timeout, self._cancel_if_detached)
        elif self._log.stale and self._subscribers:
            self._restart_timer(RETRY_SECONDS, self._repair)
        else:
            self._restart_timer(SETTLE_SECONDS if self._log.seq else 0, self._settle)

    def _restart_timer(self, seconds: float, action: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._services.spawn(action()))

    async def _cancel_if_detached(self) -> None:
        if self._turn and not self._subscribers:
            self._turn[0].cancel()

    async def _settle(self) -> None:
        async with self._lock:
            if len(self._log.events) > 1 and not (self._log.stale or self._log.running_turn):
                try:
                    await self._log.write(keep_from=self._log.seq)
                except (StoreUnavailable, Superseded):
                    self._set_timer()
        if not self._users and not self._turn:
            self._on_unused(self)
            await self._services.store.unsubscribe(self.key, self._on_notice)
