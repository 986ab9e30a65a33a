"""Measures how fast the CPU reads memory, which is the ceiling for decoding."""

import time

import numpy as np

from warmchat.runners.cpu.kernels.jit import entry_point
from warmchat.runners.cpu.kernels.layout import Floats, Ints, aligned_zeros
from warmchat.runners.cpu.kernels.target import LANES, STREAMS
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.vector import add, load, prefetch, splat, sum_lanes
from warmchat.runners.cpu.kernels.work_queue import finish_phase, take_tasks

PIECE = 1 << 18
AHEAD = 4096 if STREAMS == 1 else 128


@entry_point
def _sum_pieces(values: Floats, sums: Floats, queue: Ints, thread: int) -> None:
    finished = 0
    while True:
        first, end = take_tasks(queue, thread, 0, len(sums))
        if first == end:
            break
        for piece in range(first, end):
            total = splat(0.0)
            for i in range(piece * PIECE // STREAMS, (piece + 1) * PIECE // STREAMS, LANES):
                part = splat(0.0)
                for stream in range(STREAMS):
                    at = i + stream * (len(values) // STREAMS)
                    prefetch(values, at + AHEAD)
                    part = add(part, load(values, at))
                total = add(total, part)
            sums[piece] = sum_lanes(total)
        finished += end - first
    finish_phase(queue, finished, len(sums), values[:0])


class Reader:
    """Reads `size` bytes the way that the kernels read weights, with nothing else to do."""

    def __init__(self, threads, size):
        self._threads, self._sums = ThreadPool(threads), np.zeros(size // 4 // PIECE, np.float32)
        self._values = aligned_zeros((len(self._sums) * PIECE,), np.float32)
        self._values.fill(1)
        self.passes_a_second(1)

    def passes_a_second(self, passes):
        started = time.perf_counter()
        for _ in range(passes):
            self._threads.run(_sum_pieces, self._values, self._sums)
        return passes / (time.perf_counter() - started)
