"""A `TokenEngine` whose model runs in other processes."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey
from warmchat.engine.core import Load
from warmchat.engine.head_start import HeadStart
from warmchat.engine.prefetch import Prefetch
from warmchat.engine.sequence import EngineRequest
from warmchat.engine.speculative.speculator import Proposer
from warmchat.engine.speculative.translation import Translation
from warmchat.engine.stopping import Reason
from warmchat.sampling.sampler import NoChoice
from warmchat.serving.handover import MIN_PACE_SECONDS
from warmchat.serving.outside.pool import EnginePool
from warmchat.serving.outside.read_ahead import OutsidePrefetcher
from warmchat.serving.outside.reply import GaveUp, OutsideReply

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class OutsideEngine:
    """It has a thread and an event loop of its own, where listeners are called, as our own engine calls them on its."""

    def __init__(self, pool: EnginePool) -> None:
        self.pool = pool
        self.after_step: Callable[[bool], bool] = lambda idle: False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="engine", daemon=True)
        self._replies: dict[OutsideReply, asyncio.Task[Reason]] = {}
        self._prefetcher = OutsidePrefetcher(pool, self._add)
        self._prefetching: asyncio.Task[None] | None = None
        self._flush: asyncio.TimerHandle | None = None
        self._is_closing = False
        self._thread.start()

    @property
    def load(self) -> Load:
        replies = list(self._replies)
        running = sum(reply.is_running for reply in replies)
        return Load(running, len(replies) - running, foreground=self._has_turns or bool(self._prefetcher.waiting))

    @property
    def is_idle(self) -> bool:
        return not (self._replies or self._prefetcher.waiting)

    @property
    def healthy(self) -> bool:
        """Restarting this process would not bring an engine back, so those do not count."""
        return self._thread.is_alive()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """On its loop. It blocks."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def add(self, request: EngineRequest) -> None:
        self._post(partial(self._add, request))

    def prefetch(self, prefetch: Prefetch) -> None:
        """A spare one would replace its session's KV, and one without a salt could serve nobody."""
        if not prefetch.is_spare and prefetch.cache_key.salt != NO_SALT:
            self._post(partial(self._prefetch, prefetch))

    def head_start(self, session: str) -> HeadStart | None:
        return self._prefetcher.head_starts.get(session)

    def prefetch_draft(self, translation: Translation, cache_key: CacheKey) -> None:
        """The engine does its own speculation."""

    def add_proposer(self, proposer: Proposer) -> None:
        """Likewise."""

    def set_attached(self, session: str, attached: bool) -> None:
        """The engine does its own eviction."""

    def forget(self, session: str) -> Future[None]:
        """Only this process forgets. No engine has a way to erase one session's KV."""
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()

        def drop() -> None:
            self._prefetcher.drop(session)
            self._stop_background(session)
            for server in self.pool.servers:
                server.slots.forget(session)
            done.set_result(None)

        if not self._post(drop):
            done.set_result(None)
        return done

    def wake(self) -> None:
        self._post(self._look_at_replies)

    def close(self) -> None:
        if not self._is_closing:
            self._is_closing = True
            self.run(self._close())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    @property
    def _has_turns(self) -> bool:
        return any(not reply.request.is_background for reply in list(self._replies))

    def _post(self, command: Callable[[], None]) -> bool:
        with suppress(RuntimeError):  # the loop has closed
            return not self._is_closing and bool(self._loop.call_soon_threadsafe(command))
        return False

    def _add(self, request: EngineRequest) -> None:
        stopping = [] if request.is_background else self._stop_background()
        if not request.is_background:
            self._prefetcher.drop(request.session)
        reply = OutsideReply(request, self.pool, self._on_news)
        task = self._replies[reply] = self._loop.create_task(self._run(reply, stopping))
        task.add_done_callback(partial(self._end, reply))
        if request.criterion.interrupted or (request.is_background and self._has_turns):
            task.cancel()

    async def _run(self, reply: OutsideReply, stopping: list[asyncio.Task[Any]]) -> Reason:
        if stopping:  # one of them may hold this session's slot
            await asyncio.wait(stopping)
        return await reply.run()

    def _end(self, reply: OutsideReply, task: asyncio.Task[Reason]) -> None:
        del self._replies[reply]
        failure = None if task.cancelled() else task.exception()
        if self._is_closing:
            return
        reason: Reason = "cancelled" if task.cancelled() else "error" if failure else task.result()
        if failure and not isinstance(failure, GaveUp | NoChoice):
            log.error("A reply failed", exc_info=failure)
            failure = GaveUp(f"reading the engine's answer raised {type(failure).__name__}")
        reply.request.listener.on_end(reason, reply.counts, str(failure) if failure else None)
        self._on_news()
        self._loop.call_soon(self._go_on_prefetching)  # after any request with which the listener goes on

    def _prefetch(self, prefetch: Prefetch) -> None:
        session = prefetch.cache_key.session
        turns = (reply.request for reply in self._replies if not reply.request.is_background)
        if session == NO_SESSION or all(turn.session != session for turn in turns):
            self._prefetcher.put(prefetch)
            for reply, task in self._replies.items():
                if reply.request.is_background:
                    task.cancel()
            self._go_on_prefetching()

    def _go_on_prefetching(self) -> None:
        """Only while no reply runs."""
        if self._prefetcher.waiting and not (self._replies or self._prefetching or self._is_closing):
            self._prefetching = self._loop.create_task(self._prefetcher.run())
            self._prefetching.add_done_callback(self._end_prefetching)

    def _end_prefetching(self, task: asyncio.Task[None]) -> None:
        self._prefetching = None
        if not task.cancelled() and (failure := task.exception()):
            log.error("Reading ahead failed", exc_info=failure)
            self._prefetcher.waiting.clear()
        self._go_on_prefetching()

    def _stop_background(self, session: str | None = None) -> list[asyncio.Task[Any]]:
        replies = ((reply.request, task) for reply, task in self._replies.items())
        tasks: list[asyncio.Task[Any]] = [
            task for request, task in replies if request.is_background and session in (None, request.session)
        ]
        tasks += [self._prefetching] if self._prefetching else []
        for task in tasks:
            task.cancel()
        return tasks

    def _look_at_replies(self) -> None:
        for reply, task in self._replies.items():
            reply.room.set()
            if reply.request.criterion.interrupted and not task.cancelling():
                task.cancel()

    def _on_news(self) -> None:
        """Updates that are not due yet are sent a little later, as no next step may come.

        The timer runs only while there are some, since each wake-up takes a core from an engine on this machine.
        """
        if self.after_step(False):
            self._flush = self._flush or self._loop.call_later(MIN_PACE_SECONDS, self._send_all)
        elif self._flush:
            self._flush.cancel()
            self._flush = None

    def _send_all(self) -> None:
        self._flush = None
        self.after_step(True)

    async def _close(self) -> None:
        tasks = [*self._replies.values(), *filter(None, [self._prefetching])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.pool.close()
        await self._loop.shutdown_asyncgens()
