"""Measures how fast the CPU reads memory, which is the ceiling for decoding."""

import time

import numpy as np

from warmchat.kernels.board import claim, finish_phase
from warmchat.kernels.jit import entry_point
from warmchat.kernels.layout import Floats, Ints, aligned_zeros
from warmchat.kernels.target import LANES
from warmchat.kernels.team import Team
from warmchat.kernels.vector import add, load, prefetch, splat, sum_lanes

PIECE = 1 << 18
AHEAD = 1024


@entry_point
def _sum_pieces(values: Floats, sums: Floats, board: Ints, thread: int) -> None:
    finished = 0
    while True:
        piece = claim(board, thread, 0, len(sums))
        if piece < 0:
            break
        total = splat(0.0)
        for i in range(piece * PIECE, (piece + 1) * PIECE, LANES):
            prefetch(values, i + AHEAD)
            total = add(total, load(values, i))
        sums[piece] = sum_lanes(total)
        finished += 1
    finish_phase(board, finished, len(sums))


def read_bandwidth(threads: int, size: int, rounds: int = 30) -> float:
    """Bytes a second when `threads` read `size` bytes: the best of several rounds."""
    sums = np.zeros(max(1, size // 4 // PIECE), np.float32)
    values = aligned_zeros((len(sums) * PIECE,), np.float32)
    values.fill(1)
    team, best = Team(threads), float("inf")
    for _ in range(rounds):
        started = time.perf_counter()
        team.run(_sum_pieces, values, sums)
        best = min(best, time.perf_counter() - started)
    team.close()
    return values.nbytes / best
