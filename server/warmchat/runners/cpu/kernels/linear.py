"""One matrix product as a compiled call of its own, for models whose other layers run in torch."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmchat.runners.cpu.kernels.jit import entry_point, kernel
from warmchat.runners.cpu.kernels.layout import Floats, Ints
from warmchat.runners.cpu.kernels.matmul import multiply_rows, rows_fitting, set_input
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES, PANEL
from warmchat.runners.cpu.kernels.vector import load, store
from warmchat.runners.cpu.kernels.work_queue import finish_phase, take_tasks

# The columns of `bands`. A band is some rows of the input that one expert multiplies; a plain matrix is expert 0.
# Its records begin at a whole tile, so they may lie further on than its rows.
EXPERT, FIRST_ROW, ROW_COUNT, FIRST_RECORD = range(4)


class _Arrays(NamedTuple):
    """The fields of `Model` and `Scratch` that a matmul reads."""

    formats: NDArray[np.void]
    weights: NDArray[np.uint8]
    input_orders: Ints
    records: NDArray[np.uint8]


@kernel
def _multiply_panel(op: Operation, arrays: Any, band: Ints, panel: int, out: Floats, sums: Floats) -> None:
    own_panel, most = band[EXPERT] * (op["outputs"] // PANEL) + panel, rows_fitting(sums, 1)
    for row in range(0, band[ROW_COUNT], most):
        record, rows = band[FIRST_RECORD] + row, min(most, band[ROW_COUNT] - row)
        multiply_rows(op, arrays, arrays, range(own_panel, own_panel + 1), record, record + rows, sums)
        for i in range(0, rows * PANEL, LANES):
            store(out[band[FIRST_ROW] + row + i // PANEL], panel * PANEL + i % PANEL, load(sums, i))


@kernel
def _set_input(op: Operation, arrays: Any, bands: Ints, inputs: Floats, row: int, private: Floats) -> None:
    index = 0
    while row >= bands[index, FIRST_ROW] + bands[index, ROW_COUNT]:
        index += 1
    set_input(op, arrays, arrays, bands[index, FIRST_RECORD] + row - bands[index, FIRST_ROW], inputs[row], private)


@entry_point
def run_matmul(
    operations: NDArray[np.void],
    formats: NDArray[np.void],
    weights: NDArray[np.uint8],
    input_order: Ints,
    bands: Ints,
    inputs: Floats,
    records: NDArray[np.uint8],
    private: Floats,
    out: Floats,
    queue: Ints,
    thread: int,
) -> None:
    """Every thread calls it. `operations` and `formats` have one entry each, and `out` is [row, output]."""
    op, arrays = operations[0], _Arrays(formats, weights, input_order, records)
    panels, earlier_tasks = op["outputs"] // PANEL, 0
    for phase, tasks in enumerate((len(inputs), len(bands) * panels)):
        finished = 0
        while True:
            first, end = take_tasks(queue, thread, earlier_tasks, tasks)
            if first == end:
                break
            for task in range(first, end):
                if phase == 0:
                    _set_input(op, arrays, bands, inputs, task, private[thread])
                else:
                    _multiply_panel(op, arrays, bands[task // panels], task % panels, out, private[thread])
            finished += end - first
        earlier_tasks += tasks
        finish_phase(queue, finished, earlier_tasks, weights[:0])
