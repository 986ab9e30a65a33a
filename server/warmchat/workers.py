"""Runs work that grows with a client's input off the event loop, and charges it to that client's identity."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel

Result = TypeVar("Result")

THREADS = 16
MAX_WORKERS_PER_OWNER = 2
LARGE = 64 << 10  # bytes; work on less takes about as long as handing it to a thread
VALUE_BYTES = 32  # what each value of an array or object counts as
PAUSE_SECONDS_PER_BYTE = 5e-9  # about twice what decoding JSON takes


def rough_size(value: Any) -> int:
    """About the bytes of a document. Counting stops once they exceed `LARGE`, so it is always quick."""
    size, unseen = 0, [value]
    while unseen and size <= LARGE:
        item = unseen.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict | list | tuple):
            size += VALUE_BYTES * len(item)
            if size <= LARGE:
                unseen += item.values() if isinstance(item, dict) else item
        elif isinstance(item, BaseModel):
            unseen.append(vars(item))
    return size


def is_large(value: Any) -> bool:
    return rough_size(value) > LARGE


async def on_thread_if_large(given: Any, work: Callable[[], Result]) -> Result:
    """Like `run_if_large`, for work on stored data, which is charged to no identity."""
    return await asyncio.to_thread(work) if is_large(given) else work()


def release_gil_for(size: int) -> None:
    """Sleep briefly after a large text, so that the engine's thread can take the GIL. Parsing holds it throughout."""
    if size > LARGE:
        time.sleep(size * PAUSE_SECONDS_PER_BYTE)


async def on_daemon_thread(work: Callable[[], Result]) -> Result:
    """For work such as a download, which must not delay the process's exit."""
    outcome: Future[Result] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return await asyncio.wrap_future(outcome)


class OwnerLimit:
    """A semaphore for each identity, for as long as something holds or awaits it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, owner: str) -> asyncio.Semaphore:
        return self._semaphores.setdefault(owner, asyncio.Semaphore(self._slots))


class Workers:
    """Use it on the event loop."""

    def __init__(self, threads: int = THREADS, per_owner: int = MAX_WORKERS_PER_OWNER) -> None:
        self._threads = ThreadPoolExecutor(threads, "worker")
        self._limit = OwnerLimit(per_owner)

    async def run(self, owner: str, work: Callable[[], Result]) -> Result:
        """A thread cannot be stopped, so the work keeps its slot until it ends, even if the caller is cancelled."""
        slots = self._limit.of(owner)

        def release(done: asyncio.Future[Result]) -> None:
            slots.release()
            done.exception()  # Retrieve it, or asyncio logs it when the caller has been cancelled.

        await slots.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        running.add_done_callback(release)
        try:
            await asyncio.wait([running])
            return running.result()
        finally:
            del running  # with its exception's traceback it would form a cycle, which keeps the input in memory

    async def run_if_large(self, owner: str, given: Any, work: Callable[[], Result]) -> Result:
        """For work whose time is in proportion to the size of `given`."""
        return await self.run(owner, work) if is_large(given) else work()
