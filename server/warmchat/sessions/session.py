"""A session that is open in this process.

It handles client requests and other servers' notices, and is evicted when idle.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from warmchat.protocol.codecs import Frame
from warmchat.protocol.errors import Close, Refusal
from warmchat.protocol.frames import Check, Confirm, Prepare, Send
from warmchat.serving.input_processor import ConversationCache
from warmchat.serving.pool.registry import ModelNotLoaded
from warmchat.sessions import amendments
from warmchat.sessions.admission import Admission, ModelWait
from warmchat.sessions.log import RETRY_SECONDS, SessionLog, Superseded
from warmchat.sessions.ownership import Ownership
from warmchat.sessions.read_ahead import ReadAhead
from warmchat.sessions.services import Services
from warmchat.sessions.sockets import CHANGED, Sockets, Subscriber
from warmchat.sessions.tasks import retrieve_exception
from warmchat.sessions.tool_step import answer_key
from warmchat.sessions.upkeep import Upkeep
from warmchat.store.interface import Erasure, Event, Hold, SessionDamaged, SessionKey, Signal, StoreUnavailable

Result = TypeVar("Result")

IDLE_SECONDS = 60.0  # after this long idle, the log is truncated to its last event and the session is evicted
MAX_WRITE_TRIES = 8  # a write is retried when another server has written first


class Session:
    def __init__(self, key: SessionKey, services: Services, on_unused: Callable[["Session"], None]) -> None:
        self.key, self._services, self._on_unused = key, services, on_unused
        self._sockets = sockets = Sockets()
        self._log = SessionLog(key, services.store, services.journal, sockets.publish, sockets.close)
        self.tokenizer_cache = ConversationCache()
        self._lock = asyncio.Lock()  # held by whatever may start or stop a turn, or reload the log
        self._read_ahead = ReadAhead(services, self._log, self.tokenizer_cache, self._lock.locked)
        self._upkeep = Upkeep(services, self._log, self.amend, self._lock.locked, self._reschedule)
        self._ownership = Ownership(
            services, self._log, sockets, self._lock, self._on_turn_change, self.tokenizer_cache
        )
        self._users = 0
        self._subscribed = self._reloading = False
        self._timer: asyncio.TimerHandle | None = None

    @property
    def lease(self) -> Hold | None:
        return self._log.hold

    @property
    def is_generating(self) -> bool:
        return self._ownership.is_local

    def hold(self) -> None:
        """Keep the session in memory until `release`."""
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        self._reschedule()

    async def attach(self, subscriber: Subscriber, cursor: str | None) -> None:
        async with self._lock:
            # The client may have come from a server whose last events are still on their way to this one.
            await self._refresh(afresh=cursor is not None and self._log.since(cursor) is None)
            self._sockets.add(subscriber, self._log, cursor)
            self._read_ahead.set_attached(True)
            self._reschedule()

    def detach(self, subscriber: Subscriber) -> None:
        self._sockets.discard(subscriber)
        if not self._sockets:
            self._read_ahead.set_attached(False)

    def prepare(self, subscriber: Subscriber, frame: Prepare) -> None:
        if not subscriber.is_closing:
            self._read_ahead.prepare(frame, subscriber.push)

    def on_model_loaded(self) -> None:
        self._read_ahead.restart()

    async def send(self, subscriber: Subscriber, send: Send, waited: ModelWait | None = None) -> None:
        """Start a turn, or raise `Refusal`, `ModelNotLoaded` or `StoreUnavailable`."""
        admission = Admission(self._services, self._log, send, waited, self._read_ahead.take_seed())

        async def accept() -> None:
            if not subscriber.is_closing:  # otherwise the session was deleted, or has diverged from the client's view
                await self._accept(subscriber, admission, send)

        await self._write(accept)

    async def check(self, check: Check) -> Frame:
        """Validate a turn without starting it, or raise `Refusal`. No model is loaded for this."""
        checked: Frame = {"type": "checked", "turn": check.turn}
        admission = Admission(self._services, await self.read(), check.as_send())
        with suppress(ModelNotLoaded), ExitStack() as claims:
            admitted = await admission.admit(self.tokenizer_cache, claims)
            assert admitted.job and admitted.claim
            checked |= {
                "prompt_tokens": len(admitted.job.prompt.tokens),
                "context": admitted.claim.service.model.context,
            }
        return checked

    async def read(self, *, afresh: bool = False) -> SessionLog:
        """The session's log, which the caller must not change.

        Only with `afresh` is it sure to have other servers' latest writes.
        """
        async with self._lock:
            await self._refresh(afresh=afresh)
            return self._log

    async def amend(self, change: Callable[[SessionLog], Awaitable[Result]]) -> Result:
        """Let `change` write while no turn runs. It is called again if another server has written first."""

        async def while_idle() -> Result:
            if self._log.running_turn:
                raise Refusal("busy", "a reply is running in this conversation")
            return await change(self._log)

        result = await self._write(while_idle)
        self._read_ahead.restart()
        return result

    async def erase(self, message: str) -> None:
        """A running reply is stopped first, as its prompt may hold the message."""

        async def remove(log: SessionLog) -> Erasure:
            await self._ownership.interrupt()
            if log.stale or log.running_turn:
                raise Superseded
            if message in log.transcript.messages:  # otherwise the session has just been deleted
                await amendments.erase(log, self._services.store, message)
            return Erasure(self.key, message)

        await self.remove_text(remove)

    async def remove_text(self, remove: Callable[[SessionLog], Awaitable[Erasure]]) -> None:
        """Let `remove` write, and then drop every copy of what it removed, on every server."""

        async def attempt() -> Erasure:
            erasure = await remove(self._log)
            await self._drop_copies(erasure)
            return erasure

        await self._services.finish_erasures(await self._write(attempt))

    async def on_remote_erasure(self, erasure: Erasure) -> None:
        """Drop this server's copies of text that another server has removed."""
        async with self._lock:
            while self._subscribed:
                try:
                    if self._ownership.is_local and not await self._log.is_owned():
                        await self._ownership.abandon()
                    await self._refresh(afresh=True)
                    break
                except SessionDamaged:
                    break
                except StoreUnavailable:
                    await asyncio.sleep(RETRY_SECONDS)
            await self._drop_copies(erasure)
        await self._services.forgotten(self.key)

    async def cancel(self, turn: str) -> None:
        await self._find_running_turn()
        await self._ownership.cancel(turn)

    async def answer_now(self, turn: str) -> None:
        await self._find_running_turn()
        await self._ownership.answer_now(turn)

    async def confirm(self, answer: Confirm) -> None:
        """An answer to a call that is not waiting for one is ignored, so a client can safely repeat it."""
        await self._find_running_turn()
        await self._ownership.answer(answer_key(answer.turn, answer.call), answer.allow)

    async def cancel_running(self) -> None:
        if turn := self._log.running_turn:
            await self.cancel(turn)

    async def delete(self, unused_since: float | None = None, at: int | None = None) -> bool:
        """Delete the session. The caller then calls `Services.finish_erasures`.

        If given, it must be `unused_since` that time, or its last event must still be number `at`.
        """
        async with self._lock:
            if unused_since is not None:
                stored = await self._services.store.load(self.key)
                if stored and stored.meta.updated >= unused_since:
                    return False
                at = 0 if not stored else None if stored.damaged else stored.events[-1].seq
            if at is not None and self._ownership.is_local:
                return False
            await self._stop_for_deletion()  # first, since the store may delete the session and fail to confirm it
            try:
                deleted = await self._services.store.delete(self.key, at)
            except StoreUnavailable:
                self._log.mark_in_doubt()
                raise
            if at is not None and not deleted:
                self._log.mark_in_doubt()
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

    async def _find_running_turn(self) -> None:
        if self._log.in_doubt and not self._ownership.is_local:
            await self.read()

    async def _write(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        async def persist() -> Result:
            async with self._lock:
                for _ in range(MAX_WRITE_TRIES):
                    await self._refresh()
                    with suppress(Superseded):
                        return await attempt()
                raise StoreUnavailable(CHANGED)

        self.hold()
        writing = self._services.tasks.spawn(persist())
        writing.add_done_callback(lambda _: self.release())
        writing.add_done_callback(retrieve_exception)  # its caller may be gone
        # Shielded, or a cancelled caller could interrupt a reply without replacing it, or store a turn without running
        # it.
        try:
            return await asyncio.shield(writing)
        finally:
            del writing  # with a refusal's traceback it would form a cycle, which keeps the frame in memory

    async def _accept(self, subscriber: Subscriber, admission: Admission, send: Send) -> None:
        await admission.refuse_duplicate()
        if self._log.paused:
            raise StoreUnavailable("the running reply is waiting for the store")
        with self._services.quota.turn(self.key), ExitStack() as claims:
            running = self._log.running_turn
            admitted = await admission.admit(self.tokenizer_cache, claims)
            if self._log.running_turn not in (None, running) or (self._log.in_doubt and not self._ownership.is_local):
                raise Superseded  # another server has started a turn meanwhile, which may be this very one
            if self._log.running_turn and not (send.interrupt or self._ownership.is_cancelled):
                raise Refusal("busy", "a reply is running: cancel it, or send with interrupt: true")
            if running or self._ownership.is_local:
                await self._ownership.interrupt()
            if running and not self._log.stale:
                await admission.refuse_duplicate()
                admission.follow_interrupted(running)
                # Build the prompt again, now that the interrupted reply has its final text.
                admitted = await admission.admit(self.tokenizer_cache, claims, ignore_size_limit=True)
            if self._log.stale or self._log.running_turn or subscriber.is_closing:
                raise Superseded
            self._read_ahead.stop(send.options)
            self._upkeep.note_turn(send.options)
            await admission.commit(admitted)
            if (job := admitted.job) and admitted.claim:
                generator = admitted.claim.service
                self._ownership.run(lambda turn: turn.generate(generator, job, subscriber.send_paced), claims.pop_all())
            else:
                self._read_ahead.schedule()

    async def _refresh(self, *, afresh: bool = False) -> None:
        if not self._subscribed:
            await self._log.reload()
            await self._services.store.subscribe(self.key, self._log.seq, self._on_notice)
            self._subscribed = True
        elif afresh and not (self._log.stale or self._ownership.is_local or await self._log.is_current()):
            self._log.stale = True
        await self._ownership.catch_up()

    async def _drop_copies(self, erasure: Erasure) -> None:
        """The caller holds the lock, so that no turn starts from the caches meanwhile."""
        self._upkeep.stop()
        await self._services.erasure_watchers.notify(erasure)
        self.tokenizer_cache.clear()
        self._services.forget(self.key)
        self._read_ahead.restart()

    async def _stop_for_deletion(self) -> None:
        self._read_ahead.set_attached(False)
        self._read_ahead.forget_options()
        await self._ownership.abandon()
        await self._drop_copies(Erasure(self.key))

    async def _on_remote_deletion(self) -> None:
        """Drop the caches of a session that another server has deleted, unless it has been created again since."""
        async with self._lock:
            if self._log.stale:
                await self._stop_for_deletion()

    def _on_notice(self, notice: Event | Signal) -> None:
        if isinstance(notice, Event):
            if self._log.apply_remote(notice):
                self._ownership.on_lease_lost()
                if self._log.in_doubt or notice.frame["type"] != "delta":
                    self._ownership.wake_watcher()
                    self._on_turn_change()
        elif notice.kind == "cancel":
            self._ownership.cancel_local(notice.turn)
        elif notice.kind == "answer":
            self._ownership.note_answer_now(notice.turn)
        elif notice.kind in ("allow", "deny"):
            self._ownership.note_answer(notice.turn, notice.kind == "allow")
        elif notice.kind == "present":
            self._reschedule()
        elif notice.kind == "released":
            self._ownership.wake_watcher()
        elif notice.kind == "missed":
            if not self._ownership.is_local:  # a local turn finds a missed event when its next append fails
                self._log.mark_in_doubt()
                self._reschedule()
        else:
            self._log.mark_in_doubt()
            self._sockets.close(Close.DELETED, "the session was deleted")
            self._services.tasks.spawn(self._on_remote_deletion())

    def _on_turn_change(self) -> None:
        self._read_ahead.schedule()
        self._upkeep.schedule()
        self._reschedule()

    def _reschedule(self) -> None:
        """Re-arm the detach or idle timer, watch a turn on another server, and reload the log if it is in doubt."""
        if self._services.stopping:
            return
        self._ownership.watch()
        if self._ownership.is_local:
            self._restart_timer(self._services.settings.detach_timeout, self._cancel_if_detached)
            return
        if self._log.in_doubt and self._sockets and not self._reloading:
            self._reloading = True
            self._services.tasks.spawn(self._reload_until_current())
        self._restart_timer(IDLE_SECONDS if self._log.seq else 0, self._on_idle)

    def _restart_timer(self, seconds: float, action: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, lambda: self._services.tasks.spawn(action()))

    async def _reload_until_current(self) -> None:
        """Reload the log as soon as the store is reachable, so that attached sockets get what they missed."""
        try:
            while self._log.in_doubt and self._sockets and not self._ownership.is_local:
                try:
                    await self.read()
                except StoreUnavailable:
                    await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._reloading = False
        self._on_turn_change()

    async def _cancel_if_detached(self) -> None:
        if not self._sockets:
            self._ownership.cancel_local(self._log.running_turn, is_detached=True)

    async def _on_idle(self) -> None:
        async with self._lock:
            if len(self._log.events) > 1 and not (self._log.stale or self._log.running_turn):
                try:
                    await self._log.write(keep_from=self._log.seq)
                except (StoreUnavailable, Superseded):
                    self._reschedule()
        if not (self._users or self._ownership.is_local or self._ownership.is_watching or self._upkeep.is_running):
            self._on_unused(self)
            await self._services.store.unsubscribe(self.key, self._on_notice)
