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
    def __init__(self, name: str, delay: float) -> None:
        """Each job waits `delay` seconds, unless it is hurried."""
        self._name, self._delay = name, delay
        self._jobs: SimpleQueue[tuple[float, Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._hurried = threading.Condition()
        self._hurried_at = 0.0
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
        with self._hurried:
            self._hurried_at = time.monotonic()
            self._hurried.notify()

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
            with self._hurried:
                if submitted > self._hurried_at:
                    self._hurried.wait(max(0, submitted + self._delay - time.monotonic()))
            try:
                result = job()
            except Exception as error:
                if not has_warned:
                    log.warning("Could not keep a copy of the KV cache: %s", error)
                result, has_warned = None, True
            else:
                has_warned &= result is None
            future.set_result(result)
