"""The threads that run a kernel together."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from warmchat.runners.cpu.kernels.work_queue import new_work_queue


class ThreadPool:
    """The calling thread and `size - 1` workers, which sleep between calls."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._jobs: list[SimpleQueue[tuple[Any, ...] | None]] = [SimpleQueue() for _ in range(size - 1)]
        for thread, jobs in enumerate(self._jobs, start=1):
            threading.Thread(target=self._work, args=(jobs, thread), name=f"kernel-{thread}", daemon=True).start()

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(*arguments, queue, thread)` on every thread, and return when the caller's own call does."""
        queue = new_work_queue(self.size)
        for jobs in self._jobs:
            jobs.put((function, *arguments, queue))
        function(*arguments, queue, 0)

    def close(self) -> None:
        for jobs in self._jobs:
            jobs.put(None)

    @staticmethod
    def _work(jobs: SimpleQueue[tuple[Any, ...] | None], thread: int) -> None:
        while job := jobs.get():
            job[0](*job[1:], thread)
