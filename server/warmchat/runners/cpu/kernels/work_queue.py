"""How threads share a step: a board of counters from which they claim tasks, phase by phase.

Each thread has its own run of a phase's tasks, so that it reads memory in order, and then takes from the others' runs.
A phase ends when its tasks are done, whoever did them. A thread that is late or has lost its core holds up nothing
but the one task in its hands.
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
NAP_MICROSECONDS = 20


def new_work_queue(threads: int) -> Ints:
    """Row 0 counts finished tasks; row `1 + i` is thread `i`'s place in its run."""
    return np.zeros((threads + 1, SPACING), np.int64)


@operation(types.int64)
def _read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(counter, "acquire", 8)


@operation()
def _increase(builder: Any, counter: Any, amount: Any) -> None:
    builder.atomic_rmw("add", counter, amount, "acq_rel")


@operation(types.boolean)
def _replace(builder: Any, counter: Any, expected: Any, value: Any) -> Any:
    return builder.extract_value(builder.cmpxchg(counter, expected, value, "acq_rel", "acquire"), 1)


@operation()
def _pause(builder: Any, _spins: Any) -> None:
    if X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@operation()
def _nap(builder: Any, microseconds: Any) -> None:
    call(builder, "usleep", I32, builder.trunc(microseconds, I32))


@kernel
def take_task(queue: Ints, thread: int, before: int, tasks: int) -> int:
    """Take one of a phase's `tasks`, or return -1. `before` counts the tasks of all earlier phases."""
    threads = len(queue) - 1
    for turn in range(threads):
        owner = (thread + turn) % threads
        first, end = before + tasks * owner // threads, before + tasks * (owner + 1) // threads
        while first < end:
            place: int = _read(queue[1 + owner])
            task = max(place, first)
            if task >= end:
                break
            if _replace(queue[1 + owner], place, task + 1):
                return task - before
    return -1


@kernel
def finish_phase(queue: Ints, finished: int, total: int) -> None:
    """Report this thread's `finished` tasks, and wait until `total` are done."""
    if finished:
        _increase(queue[0], finished)
    spins = 0
    while _read(queue[0]) < total:
        spins += 1
        if spins < SPINS:
            _pause(spins)
        else:
            _nap(NAP_MICROSECONDS)
