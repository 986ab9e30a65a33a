"""How many threads compute on a CPU."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

MAX_THREADS = 16  # decoding is bound by memory bandwidth long before this


def default_threads() -> int:
    """The physical cores that this process may use."""
    limits = [psutil.cpu_count(logical=False) or 1, MAX_THREADS]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):  # no control group, or no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)
