"""Tracks which server runs a session's turn: this one under its lease, or another, whose turn it takes over if that one
dies.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace

from warmchat.serving.input_processor import ConversationCache
from warmchat.sessions.log import RETRY_SECONDS, SessionLog, Superseded
from warmchat.sessions.record import can_resume
from warmchat.sessions.services import Services
from warmchat.sessions.sockets import Sockets
from warmchat.sessions.tool_step import Answers, answer_key
from warmchat.sessions.turn import Turn
from warmchat.store.interface import Signal, StoreUnavailable

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0  # between polls of another server's lease
INTERRUPT_SECONDS = 30.0  # the longest wait for a cancelled turn to end, which takes one step of the model


class Ownership:
    def __init__(
        self,
        services: Services,
        session_log: SessionLog,
        sockets: Sockets,
        lock: asyncio.Lock,
        on_change: Callable[[], None],
        tokenizer_cache: ConversationCache,
    ) -> None:
        """`on_change` is called when a turn starts or stops running here."""
        self._services = services
        self._log = session_log
        self._sockets = sockets
        self._lock = lock
        self._on_change = on_change
        self._tokenizer_cache = tokenizer_cache
        self._answers = Answers()
        self._local: tuple[Turn, asyncio.Task[None]] | None = None
        self._cancelled_turn: str | None = None  # the last turn that was cancelled through this server
        self._hurried_turn: str | None = None  # the last turn that was asked to answer now
        # The last turn whose lease we lost while alive, so that its recovery does not suspect it of a crash.
        self._lost_turn: str | None = None
        self._watcher: asyncio.Task[None] | None = None
        self._remote_change = asyncio.Event()

    @property
    def is_local(self) -> bool:
        return self._local is not None

    @property
    def is_cancelled(self) -> bool:
        return self._local[0].cancelled if self._local else self._cancelled_turn == self._log.running_turn

    @property
    def is_watching(self) -> bool:
        return self._watcher is not None and not self._watcher.done()

    def run(self, work: Callable[[Turn], Awaitable[None]], held: ExitStack) -> None:
        """`held` is closed when the turn stops running here."""
        turn = Turn(self._services, self._log, self._sockets.publish, self._tokenizer_cache, self._answers)
        held.enter_context(self._services.quota.turn(self._log.key, accepted=True))
        if turn.key == self._cancelled_turn or turn.was_cancelled:
            turn.cancel()
        if turn.key == self._hurried_turn:
            turn.answer_now()

        async def run() -> None:
            try:
                await work(turn)
            except Superseded:
                log.warning("A reply's lease was lost", extra=turn.labels)
                self._lost_turn = turn.key
            except Exception:
                log.exception("A turn broke off", extra=turn.labels)
                self._log.mark_in_doubt()
                self._sockets.close()

        def finish(_: object) -> None:
            turn.cancel()
            held.close()
            self._local = None
            self._on_change()

        self._local = (turn, self._services.tasks.spawn(run()))
        self._local[1].add_done_callback(finish)
        self._on_change()

    async def catch_up(self) -> None:
        """Reload the log if it is stale, and resume a turn whose lease has expired. The caller holds the lock."""
        if self._local:
            return
        if self._log.stale:
            await self._log.reload()
        if self._log.running_turn and not self._services.stopping and not await self._lease_left():
            await self._log.reload()  # the turn's record can change without an event
            if self._log.running_turn and not self._log.stale and self._may_take_over():
                with suppress(Superseded):  # another server was quicker
                    await self._log.write()
                    self.run(lambda turn: turn.recover(after_lost_lease=turn.key == self._lost_turn), ExitStack())

    def watch(self) -> None:
        """Poll the lease of a turn on another server, while a socket is attached here or a cancel is pending."""
        if self._needs_watching() and not self.is_watching:
            self._watcher = self._services.tasks.spawn(self._watch())
            self._watcher.add_done_callback(lambda _: self._on_change())

    def wake_watcher(self) -> None:
        """The other server may have ended its turn or released its lease."""
        self._remote_change.set()

    def cancel_local(self, key: str | None, *, is_detached: bool = False) -> None:
        if self._local and self._local[0].key == key:
            self._cancelled_turn = key
            self._local[0].cancel(is_detached=is_detached)

    async def cancel(self, key: str) -> None:
        self.cancel_local(key)
        if not self._local and self._log.running_turn == key:
            self._cancelled_turn = key  # `_watch` repeats the signal, since one can be lost
            await self._services.store.signal(self._log.key, Signal("cancel", key))

    def note_answer_now(self, key: str) -> None:
        """Every server that hears of it remembers it, for a takeover."""
        if self._log.running_turn == key:
            self._hurried_turn = key
            if self._local:
                self._local[0].answer_now()

    async def answer_now(self, key: str) -> None:
        self.note_answer_now(key)
        if not self._local:
            await self._send_answers()  # `_watch` repeats it, since a signal can be lost

    def note_answer(self, call: str, allow: bool) -> None:
        """`call` is an `answer_key`. The answer is kept while its call waits, for a takeover."""
        waiting = self._calls_to_confirm()
        self._answers.by_call = {name: each for name, each in self._answers.by_call.items() if name in waiting}
        if call in waiting:
            self._answers.add(call, allow)

    async def answer(self, call: str, allow: bool) -> None:
        self.note_answer(call, allow)
        if not self._local:
            await self._send_answers()  # `_watch` repeats it, since a signal can be lost

    async def interrupt(self) -> None:
        """End the running turn, wherever it runs, and bring the log up to date. The caller holds the lock."""
        key, deadline = self._log.running_turn, time.monotonic() + INTERRUPT_SECONDS
        while self._local or (key and self._log.running_turn == key):
            if (left := deadline - time.monotonic()) <= 0:
                raise StoreUnavailable("the running reply could not be ended")
            self._remote_change.clear()
            await self.cancel(key or "")
            if self._local:
                await asyncio.wait([self._local[1]], timeout=left)
            else:
                await self._wait_for_remote_change(RETRY_SECONDS)
            await self.catch_up()

    def on_lease_lost(self) -> None:
        """Stop the local turn: another server has written, so its next write would fail."""
        if self._local:
            self._lost_turn = self._local[0].key
            self._local[1].cancel()

    async def abandon(self) -> None:
        """Stop the local turn without storing its end."""
        if self._local:
            self._local[1].cancel()
            await asyncio.wait([self._local[1]])

    async def suspend(self) -> None:
        """Stop the local turn for a clean shutdown, and record that it caused no crash."""
        if not self._local:
            return
        changes = {"recovered_at": None, "cancelled": self.is_cancelled}
        await self.abandon()
        with suppress(StoreUnavailable, Superseded):
            if self._log.stale:  # it was stopped in the middle of a write
                await self._log.reload()
            if (meta := self._log.meta) and meta.running and meta.running != meta.running | changes:
                await self._log.write(meta=replace(meta, running=meta.running | changes))

    def _calls_to_confirm(self) -> set[str]:
        return {
            answer_key(frame["turn"], frame["call"])
            for frame in self._log.tool_statuses
            if frame["status"] == "confirm"
        }

    async def _send_answers(self) -> None:
        if self._hurried_turn and self._hurried_turn == self._log.running_turn:
            await self._services.store.signal(self._log.key, Signal("answer", self._hurried_turn))
        for call, allow in list(self._answers.by_call.items()):
            if call in self._calls_to_confirm():
                await self._services.store.signal(self._log.key, Signal("allow" if allow else "deny", call))

    def _may_take_over(self) -> bool:
        """A reply that only a newer server can resume is left for one, unless all that remains is to end it."""
        record = self._log.meta.running if self._log.meta else None
        return bool(record and (self.is_cancelled or record.get("cancelled") or can_resume(record)))

    def _needs_watching(self) -> bool:
        key = self._log.running_turn
        has_interest = self._sockets or key == self._cancelled_turn
        return bool(key and not self._local and has_interest and not self._services.stopping)

    async def _lease_left(self) -> float:
        return await self._services.store.leases.left(self._log.key)

    async def _watch(self) -> None:
        while self._needs_watching():
            self._remote_change.clear()
            left = 0.0
            with suppress(StoreUnavailable):
                if not (left := await self._lease_left()):
                    async with self._lock:
                        await self.catch_up()
                elif key := self._log.running_turn:
                    signal = Signal("cancel", key) if key == self._cancelled_turn else Signal("present")
                    await self._services.store.signal(self._log.key, signal)
                    await self._send_answers()
            if self._needs_watching():
                interval = min(WATCH_SECONDS, self._services.settings.detach_timeout / 3)
                await self._wait_for_remote_change(min(left or RETRY_SECONDS, interval))

    async def _wait_for_remote_change(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._remote_change.wait()
