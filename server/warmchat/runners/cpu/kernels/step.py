"""A whole forward pass as one compiled call, which every thread makes. It walks the model's table of operations."""

from warmchat.runners.cpu.kernels.attention import attend, merge_partials
from warmchat.runners.cpu.kernels.heads import fill_rotations, rope_and_write_kv
from warmchat.runners.cpu.kernels.jit import entry_point, kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Ints, Model, Scratch, Shape
from warmchat.runners.cpu.kernels.matmul import multiply_panel, set_input
from warmchat.runners.cpu.kernels.norms import add_normed, norm_input
from warmchat.runners.cpu.kernels.operations import (
    ADD_NORMED,
    ATTEND,
    MATMUL,
    MERGE_PARTIALS,
    NORM,
    QUANTISE,
    ROPE_AND_WRITE_KV,
    ROTATIONS,
    Operation,
)
from warmchat.runners.cpu.kernels.target import PANEL
from warmchat.runners.cpu.kernels.work_queue import finish_phase, take_task

BAND = 128  # tokens that meet every panel before the next tokens do, so that their rows stay in the L2 cache


@kernel
def _run_for_token(
    op: Operation, shape: Shape, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats
) -> None:
    kind, width = op["kind"], op["inputs"]
    if kind == NORM:
        norm_input(op, model, batch, scratch, token, private)
    elif kind == ROPE_AND_WRITE_KV:
        rope_and_write_kv(op, shape, model, batch, scratch, token)
    elif kind == MERGE_PARTIALS:
        merge_partials(shape, batch, scratch, token, private)
        set_input(op, model, scratch, token, private, private)
    elif kind == QUANTISE:
        set_input(op, model, scratch, token, scratch.product[token * width :], private)
    elif kind == ADD_NORMED:
        add_normed(op, model, batch, scratch, token, private)
    elif kind == ROTATIONS:
        fill_rotations(op, model, batch, scratch, token)


@entry_point
def run_step(shape: Shape, model: Model, batch: Batch, scratch: Scratch, queue: Ints, thread: int) -> None:
    """Work on the step until it is done. A thread that arrives after that finds no task, and writes nothing."""
    private, earlier_tasks = scratch.private[thread], 0
    for index in range(len(model.operations)):
        op = model.operations[index]
        kind, panels = op["kind"], op["outputs"] // PANEL
        tasks = tokens = len(batch.logits_indices) if op["logits_only"] else len(batch.slots)
        if kind == MATMUL:
            tasks = (tokens + BAND - 1) // BAND * panels
        elif kind == ATTEND:
            tasks = len(batch.items) * shape.kv_heads

        finished = 0
        while True:
            task = take_task(queue, thread, earlier_tasks, tasks)
            if task < 0:
                break
            if kind == MATMUL:
                first = task // panels * BAND
                multiply_panel(op, model, batch, scratch, task % panels, first, min(first + BAND, tokens), private)
            elif kind == ATTEND:
                attend(op, shape, model, batch, scratch, task, private)
            else:
                _run_for_token(op, shape, model, batch, scratch, task, private)
            finished += 1
        earlier_tasks += tasks
        finish_phase(queue, finished, earlier_tasks)
