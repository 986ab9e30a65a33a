"""A whole forward pass of a Llama-like model as one compiled call, which every thread makes."""

from warmchat.runners.cpu.kernels.attention import attend, gather_heads
from warmchat.runners.cpu.kernels.jit import entry_point, kernel
from warmchat.runners.cpu.kernels.layout import Floats, Ints, Model, Rows, Scratch, Shape
from warmchat.runners.cpu.kernels.matmul import ADD, GATE, STORE, multiply_panel, panel_bytes
from warmchat.runners.cpu.kernels.rowwise import place_heads, quantise, rms_norm
from warmchat.runners.cpu.kernels.target import PANEL
from warmchat.runners.cpu.kernels.work_queue import finish_phase, take_task

# The phases of a layer in order, then the two that follow the last layer.
NORM_IN, QKV, PLACE, ATTEND, GATHER, OUTPUT, NORM_MID, GATE_UP, QUANTISE, DOWN, NORM_OUT, HEAD = range(12)
LAYER_PHASES = NORM_OUT

BAND = 128  # rows that meet every panel before the next rows do, so that they stay in the L2 cache


@kernel
def _matrix_size(shape: Shape, phase: int) -> tuple[int, int]:
    """The inputs and outputs of a phase's matrix, or zeros if it has none."""
    if phase == QKV:
        return shape.hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_size
    if phase == OUTPUT:
        return shape.heads * shape.head_size, shape.hidden
    if phase == GATE_UP:
        return shape.hidden, 2 * shape.mlp
    if phase == DOWN:
        return shape.mlp, shape.hidden
    if phase == HEAD:
        return shape.hidden, shape.vocab
    return 0, 0


@kernel
def _run_row(
    shape: Shape, model: Model, rows: Rows, scratch: Scratch, layer: int, phase: int, row: int, private: Floats
) -> None:
    if phase == PLACE:
        place_heads(shape, model, rows, scratch, layer, row)
    elif phase == GATHER:
        gather_heads(shape, rows, scratch, row, private)
        quantise(private, 0, shape.heads * shape.head_size, scratch, row)
    elif phase == QUANTISE:
        quantise(scratch.wide, row * shape.mlp, shape.mlp, scratch, row)
    else:
        start = (rows.wanted[row] if phase == NORM_OUT else row) * shape.hidden
        rms_norm(rows.hidden, start, model.norms[2 * layer + (phase == NORM_MID)], model.epsilon, private, 0)
        quantise(private, 0, shape.hidden, scratch, row)


@entry_point
def run_step(shape: Shape, model: Model, rows: Rows, scratch: Scratch, queue: Ints, thread: int) -> None:
    """Work on the step until it is done. Only the board is touched once it is, so a thread may arrive late."""
    private, before, matrix = scratch.private[thread], 0, 0
    for index in range(shape.layers * LAYER_PHASES + 2):
        layer, phase = divmod(index, LAYER_PHASES)
        count = len(rows.positions)
        if layer == shape.layers:
            phase, count = phase + LAYER_PHASES, len(rows.wanted)
        width, outputs = _matrix_size(shape, phase)
        panels = outputs // PANEL
        tasks = count
        if panels:
            tasks = (count + BAND - 1) // BAND * panels
        elif phase == ATTEND:
            tasks = len(rows.items) * shape.kv_heads

        finish, out, out_width = STORE, scratch.wide, outputs
        if phase == GATE_UP:
            finish, out_width = GATE, shape.mlp
        elif phase == HEAD:
            out = rows.logits
        elif phase != QKV:
            finish, out = ADD, rows.hidden

        finished = 0
        while True:
            task = take_task(queue, thread, before, tasks)
            if task < 0:
                break
            if panels:
                first = task // panels * BAND
                multiply_panel(
                    model.weights, matrix, width, task % panels,
                    scratch, first, min(first + BAND, count),
                    finish, out, out_width, private,
                )  # fmt: skip
            elif phase == ATTEND:
                attend(shape, model, rows, scratch, layer, task, private)
            else:
                _run_row(shape, model, rows, scratch, layer, phase, task, private)
            finished += 1
        before += tasks
        matrix += panels * panel_bytes(width)
        finish_phase(queue, finished, before)
