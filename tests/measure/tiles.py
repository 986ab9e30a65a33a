"""One core's matmul speed in each ggml type, by its CPU time: `python -m tests.measure.tiles [TYPE ...]`.

Set NUMBA_CPU_NAME and NUMBA_CPU_FEATURES to measure another instruction set.
"""

import sys
import time
from typing import NamedTuple

import numpy as np

from tests.support.formats import format_named, random_matrix
from warmchat.runners.cpu.kernels.jit import entry_point
from warmchat.runners.cpu.kernels.layout import aligned_zeros
from warmchat.runners.cpu.kernels.matmul import count_panel_tasks, multiply_rows, set_input
from warmchat.runners.cpu.kernels.operations import ABSENT, OPERATION
from warmchat.runners.cpu.kernels.target import HOST, PANEL
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.panels import pack_matrix

TYPES = ("Q4_K", "Q3_K", "Q2_K", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S")
INPUTS, OUTPUTS = 2048, 128 * 1024  # far more than the caches hold
PREFILL_ROWS, ROUNDS = 128, 10


class Arrays(NamedTuple):
    """The fields of `Model` and `Scratch` that a matmul reads."""

    formats: np.ndarray
    weights: np.ndarray
    input_orders: np.ndarray
    records: np.ndarray


@entry_point
def multiply(operations, arrays, inputs, private):
    for row in range(len(inputs)):
        set_input(operations[0], arrays, arrays, row, inputs[row], private)
    tasks = count_panel_tasks(operations[0], len(inputs))
    for task in range(tasks):
        panels = range(task, operations[0]["outputs"] // PANEL, tasks)
        multiply_rows(operations[0], arrays, arrays, panels, 0, len(inputs), private)


def best_rate(arrays, rows, outputs):
    """Billions of multiply-adds a second."""
    operations, seconds = np.zeros(1, OPERATION), []
    operations["inputs"], operations["outputs"], operations["input_order"] = INPUTS, outputs, ABSENT
    inputs = np.random.default_rng(0).normal(size=(rows, INPUTS)).astype(np.float32)
    private = aligned_zeros((INPUTS * PANEL,), np.float32)
    for _ in range(ROUNDS):
        started = time.thread_time()
        multiply(operations, arrays, inputs, private)
        seconds.append(time.thread_time() - started)
    return rows * outputs * INPUTS / min(seconds) / 1e9


def main(*types):
    print(f"{HOST.instructions.name}: bits a weight, and billions of multiply-adds a second")
    for name in types or TYPES:
        format = format_named(name)
        panel = pack_matrix(random_matrix(format, PANEL, INPUTS), PANEL)
        weights = aligned_zeros((OUTPUTS // PANEL, len(panel)), np.uint8)
        weights[:] = panel
        records = aligned_zeros((4 * PREFILL_ROWS * INPUTS,), np.uint8)
        arrays = Arrays(compile_formats([format], HOST), weights.ravel(), np.zeros(0, np.int64), records)
        decode, prefill = best_rate(arrays, 1, OUTPUTS), best_rate(arrays, PREFILL_ROWS, OUTPUTS // 16)
        print(f"{name:8} {format.bits_per_weight:.2f} bits, decode {decode:3.0f}, prefill {prefill:3.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
