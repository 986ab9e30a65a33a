"""Gives freed memory back to the system."""

import asyncio
import ctypes
import gc
import platform

import psutil

M_ARENA_MAX = -8  # from malloc.h
CHECK_SECONDS = 2.0
MIN_GROWTH = 24 << 20
# Counted from the last growth. The last comes after an idle session has left memory.
RELEASE_AT_CHECKS = (0, 2, 10, 35)


def release_freed_memory() -> None:
    """glibc keeps what has been freed for reuse, which is a gigabyte after packing a large model."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def freeze_libraries() -> None:
    """They hold a million long-lived objects. Unless those are frozen, each full collection stalls every reply.

    A frozen reference cycle is never freed, so call it before loading a model that may be unloaded.
    """
    gc.collect()
    gc.freeze()


def use_one_arena() -> None:
    """Each thread's own arena would keep tens of megabytes that `release_freed_memory` cannot reach."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)


async def release_after_growth() -> None:
    """A large input can outlive its request, in a reference cycle or in the allocator. Never returns."""
    process = psutil.Process()
    settled, checks = process.memory_info().rss, max(RELEASE_AT_CHECKS)
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        checks = 0 if process.memory_info().rss > settled + MIN_GROWTH else checks + 1
        if checks in RELEASE_AT_CHECKS:
            if checks:  # a collection stops every thread, so it waits until the growth has ended
                gc.collect()
            await asyncio.to_thread(release_freed_memory)
            settled = process.memory_info().rss
