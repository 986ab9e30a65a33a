"""How threads share a step: a work queue of counters from which they take tasks, one phase after another.

Each thread has its own range of a phase's tasks, so that it reads memory in order, and then steals from the others.
A phase ends when its tasks are done, whoever did them. Unlike a barrier, this waits for a thread that has lost its
core only if that thread is in the middle of a task.
"""

import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import types
from numpy.typing import NDArray

from warmchat.runners.cpu.kernels.jit import I32, call, kernel, operation
from warmchat.runners.cpu.kernels.layout import Ints
from warmchat.runners.cpu.kernels.target import CACHE_LINE, STREAMS, X86
from warmchat.runners.cpu.kernels.vector import prefetch

SPACING = 16  # counters lie on cache lines of their own
SPINS = 4000  # about 70 microseconds; a longer wait means that a thread has lost its core
SLEEP_MICROSECONDS = 20
LINES_EACH_SPIN = 8
# An atomic operation waits for the core's earlier stores, so a thread takes several tasks at once while many are left.
MOST_TAKEN, TAKEN_SHARE = 8, 4

if sys.platform == "win32":
    binding.load_library_permanently("kernel32.dll")  # so that the kernels can link to its functions


def new_work_queue(threads: int) -> Ints:
    """Row 0 counts finished tasks; row `1 + i` is thread `i`'s next task in its own range."""
    return np.zeros((threads + 1, SPACING), np.int64)


@operation(types.int64)
def _atomic_load(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@operation()
def _atomic_add(builder: Any, counter: Any, amount: Any) -> None:
    builder.atomic_rmw("add", counter, amount, "acq_rel")


@operation(types.boolean)
def _compare_and_swap(builder: Any, counter: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(counter, expected, value, "acq_rel", "acquire"), 1)


@operation()
def _pause(builder: Any, _spins: Any) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@operation()
def _sleep(builder: Any, microseconds: Any) -> None:
    """Windows sleeps for up to 16 ms at the least, so there the core is only offered to another thread."""
    if sys.platform == "win32":
        call(builder, "SwitchToThread", I32)
    else:
        call(builder, "usleep", I32, builder.trunc(microseconds, I32))


@kernel
def own_tasks(queue: Ints, thread: int, tasks: int) -> tuple[int, int]:
    """The range of a phase's `tasks` that this thread begins with."""
    threads = len(queue) - 1
    return tasks * thread // threads, tasks * (thread + 1) // threads


@kernel
def take_tasks(queue: Ints, thread: int, before: int, tasks: int) -> tuple[int, int]:
    """Take a range of a phase's `tasks`, which is empty if none is left. `before` counts all earlier phases' tasks."""
    threads = len(queue) - 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = own_tasks(queue, owner, tasks)
        while first < end:
            place: int = _atomic_load(queue[1 + owner])
            task = max(place - before, first)
            if task >= end:
                break
            count = min(MOST_TAKEN, 1 + (end - task) // TAKEN_SHARE)
            if _compare_and_swap(queue[1 + owner], place, before + task + count):
                return task, task + count
    return 0, 0


@kernel
def finish_phase(queue: Ints, finished: int, total: int, upcoming: NDArray[np.uint8], stride: int = 0) -> int:
    """Report this thread's `finished` tasks, and wait until `total` are done.

    The wait is spent prefetching `upcoming`, and with a `stride`, the other STREAMS that lie so far apart. Returns how
    many bytes of `upcoming` it has reached.
    """
    if finished:
        _atomic_add(queue[0], finished)
    spins, fetched, streams = 0, 0, STREAMS if stride else 1
    while _atomic_load(queue[0]) < total:
        spins += 1
        if fetched < len(upcoming):
            for _ in range(LINES_EACH_SPIN // streams):
                for stream in range(streams):
                    prefetch(upcoming, fetched + stream * stride)
                fetched += CACHE_LINE
        elif spins < SPINS:
            _pause(spins)
        else:
            _sleep(SLEEP_MICROSECONDS)
    return fetched
