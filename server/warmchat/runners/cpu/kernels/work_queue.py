"""How threads share a step: a work queue of counters from which they take tasks, one phase after another.

Each thread has its own range of a phase's tasks, so that it reads memory in order, and then steals from the others.
A phase ends when its tasks are done, whoever did them. Unlike a barrier, this waits for a thread that has lost its
core only if that thread is in the middle of a task.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from warmchat.runners.cpu.kernels.jit import I32, call, kernel, operation
from warmchat.runners.cpu.kernels.layout import Ints
from warmchat.runners.cpu.kernels.target import X86

SPACING = 16  # counters lie on cache lines of their own
SPINS = 4000  # about 70 microseconds; a longer wait means that a thread has lost its core
SLEEP_MICROSECONDS = 20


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
    call(builder, "usleep", I32, builder.trunc(microseconds, I32))


@kernel
def take_task(queue: Ints, thread: int, before: int, tasks: int) -> int:
    """Take one of a phase's `tasks`, or return -1. `before` counts the tasks of all earlier phases."""
    threads = len(queue) - 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = before + tasks * owner // threads, before + tasks * (owner + 1) // threads
        while first < end:
            place: int = _atomic_load(queue[1 + owner])
            task = max(place, first)
            if task >= end:
                break
            if _compare_and_swap(queue[1 + owner], place, task + 1):
                return task - before
    return -1


@kernel
def finish_phase(queue: Ints, finished: int, total: int) -> None:
    """Report this thread's `finished` tasks, and wait until `total` are done."""
    if finished:
        _atomic_add(queue[0], finished)
    spins = 0
    while _atomic_load(queue[0]) < total:
        spins += 1
        if spins < SPINS:
            _pause(spins)
        else:
            _sleep(SLEEP_MICROSECONDS)
