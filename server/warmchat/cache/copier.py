"""The thread that copies pages out of the pool and looks after their files, strictly in order."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

DELAY_SECONDS = 0.5  # lets a follow-up that comes at once have the cores, and replace a page before it is written
PATIENCE_SECONDS = 0.25

Result = TypeVar("Result")


class Copier:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[float, Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._hurried = threading.Condition()
        self._hurried_at = 0.0
        self._overdue: Future[Any] | None = None
        self._thread: threading.Thread | None = None

    def submit(self, job: Callable[[], Result]) -> Future[Result | None]:
        """A job that fails gives None."""
        if not self._thread:
            self._thread = threading.Thread(target=self._run, name="kv-out", daemon=True)
            self._thread.start()
        future: Future[Result | None] = Future()
        self._jobs.put((time.monotonic(), job, future))
        return future

    def hurry(self) -> None:
        """Do the jobs submitted so far without delay."""
        with self._hurried:
            self._hurried_at = time.monotonic()
            self._hurried.notify()

    def wait_for(self, future: Future[Any]) -> None:
        """After a wait runs out there is none until that job is done, so a slow disk cannot slow replies."""
        if not future.done() and (self._overdue is None or self._overdue.done()):
            self.hurry()
            self._overdue = future if wait([future], PATIENCE_SECONDS).not_done else None

    def close(self, seconds: float) -> None:
        if self._thread:
            self.hurry()
            self._jobs.put(None)
            self._thread.join(seconds)

    def _run(self) -> None:
        failing = False
        while item := self._jobs.get():
            submitted, job, future = item
            with self._hurried:
                if submitted > self._hurried_at:
                    self._hurried.wait(max(0, submitted + DELAY_SECONDS - time.monotonic()))
            try:
                result = job()
            except Exception as error:
                if not failing:
                    log.warning("Could not keep a copy of the KV cache: %s", error)
                result, failing = None, True
            future.set_result(result)
