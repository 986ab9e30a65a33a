"""The RMS norms of one token's row."""

import math

from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import set_input
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import LANES
from warmchat.runners.cpu.kernels.vector import fma, load, multiply, splat, store, sum_lanes


@kernel
def rms_norm(
    op: Operation, model: Model, gains: int, width: int, source: Floats, start: int, out: Floats, out_start: int
) -> None:
    """Norm `source[start:start + width]`, with the gains that begin at `model.vectors[gains]`."""
    squares = splat(0.0)
    for i in range(0, width, LANES):
        value = load(source, start + i)
        squares = fma(value, value, squares)
    factor = splat(1 / math.sqrt(sum_lanes(squares) / width + op["epsilon"]))
    for i in range(0, width, LANES):
        store(out, out_start + i, multiply(multiply(load(source, start + i), factor), load(model.vectors, gains + i)))


@kernel
def token_of(op: Operation, batch: Batch, row: int) -> int:
    return int(batch.logits_indices[row]) if op["logits_only"] else row


@kernel
def norm_input(op: Operation, model: Model, batch: Batch, scratch: Scratch, row: int, private: Floats) -> None:
    width = op["inputs"]
    start = token_of(op, batch, row) * width
    if op["vector"] == ABSENT:
        set_input(op, model, scratch, row, batch.hidden[start:], private)
    else:
        rms_norm(op, model, op["vector"], width, batch.hidden, start, private, 0)
        set_input(op, model, scratch, row, private, private)


@kernel
def add_normed(op: Operation, model: Model, batch: Batch, scratch: Scratch, row: int, private: Floats) -> None:
    width, scale = op["inputs"], splat(op["scale"])
    result = scratch.product[row * width :]
    if op["vector"] != ABSENT:
        rms_norm(op, model, op["vector"], width, result, 0, private, 0)
        result = private
    for i in range(0, width, LANES):
        store(batch.hidden, row * width + i, fma(load(result, i), scale, load(batch.hidden, row * width + i)))


@kernel
def scale_residual(op: Operation, batch: Batch, row: int) -> None:
    for at in range(row * op["inputs"], (row + 1) * op["inputs"], LANES):
        store(batch.hidden, at, multiply(load(batch.hidden, at), splat(op["scale"])))
