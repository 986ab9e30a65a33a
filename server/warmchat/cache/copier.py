"""A thread that copies pages out of the pool to one lower tier. It runs jobs strictly in order."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

MAX_WAIT_SECONDS = 0.25

Result = TypeVar("Result")


class Copier:
    def __init__(self, name: str, delay: float = 0, postponed_delay: float = 0) -> None:
        """Each job waits `delay` seconds, or up to `postponed_delay` while jobs are postponed, unless it is hurried."""
        self._name, self._delay, self._postponed_delay = name, delay, postponed_delay
        self._jobs: SimpleQueue[tuple[float, Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._schedule_changed = threading.Condition()
        self._hurried_at, self._is_postponed = 0.0, False
        self._timed_out: Future[Any] | None = None
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], Result]) -> Future[Result | None]:
        """If the job raises, its result is None. That is logged once, until some job has returned a result."""
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name=self._name, daemon=True)
            self._thread.start()
        future: Future[Result | None] = Future()
        self._jobs.put((time.monotonic(), job, future))
        return future

    def hurry(self) -> None:
        """Skip the delay for the jobs submitted so far."""
        with self._schedule_changed:
            self._hurried_at = time.monotonic()
            self._schedule_changed.notify()

    def set_postponed(self, postponed: bool) -> None:
        if postponed != self._is_postponed:
            with self._schedule_changed:
                self._is_postponed = postponed
                self._schedule_changed.notify()

    def wait_for(self, future: Future[Any]) -> None:
        """Wait briefly. After a timeout, never wait until that job is done, so that a slow disk cannot slow replies."""
        is_stuck = self._timed_out is not None and not self._timed_out.done()
        if future.done() or is_stuck:
            return
        self.hurry()
        if wait([future], MAX_WAIT_SECONDS).not_done:
            self._timed_out = future

    def close(self, seconds: float) -> None:
        if self._thread:
            self.hurry()
            self._jobs.put(None)
            self._thread.join(seconds)

    def _run(self) -> None:
        has_warned = False
        while item := self._jobs.get():
            submitted, job, future = item
            self._wait_until_due(submitted)
            try:
                result = job()
            except Exception as error:
                if not has_warned:
                    log.warning("Could not keep a copy of the KV cache: %s", error)
                result, has_warned = None, True
            else:
                has_warned &= result is None
            future.set_result(result)

    def _wait_until_due(self, submitted: float) -> None:
        with self._schedule_changed:
            while submitted > self._hurried_at:
                delay = self._postponed_delay if self._is_postponed else self._delay
                remaining = submitted + delay - time.monotonic()
                if remaining <= 0:
                    return
                self._schedule_changed.wait(remaining)
