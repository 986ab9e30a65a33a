"""The operations that only encoders have: vision towers and embedding models. Each works on one token's row.

Some encoders clamp what goes into a matmul, or comes out. An operation's `values_at` says where its two bounds lie in
`Model.vectors`, or is ABSENT.
"""

import math

from warmchat.runners.cpu.kernels.activations import gelu_tanh
from warmchat.runners.cpu.kernels.attention import merge_partials
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import set_input
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import LANES
from warmchat.runners.cpu.kernels.vector import add, fma, larger, load, multiply, splat, store, subtract, sum_lanes

FIRST_KIND = 100  # past those of `operations.py`
(
    CLAMP,  # some of the last matmul's output, in place; all the others make the next matmul's input
    LAYER_NORM,  # of the residual stream; the biases follow the gains
    LAYER_NORM_IN_PLACE,  # it replaces the residual stream, as in BERT; factors for the input follow the biases
    CLAMPED_RMS_NORM,
    CLAMPED_MERGE,  # of the partial attention results
    GELU,  # of the last matmul's output; or, with `gates_at`, that output times the GELU of its gates
) = range(FIRST_KIND, FIRST_KIND + 6)


@kernel
def _clamp(op: Operation, model: Model, values: Floats, width: int) -> None:
    if op["values_at"] != ABSENT:
        zero = splat(0.0)
        low, negated_high = splat(model.vectors[op["values_at"]]), splat(-model.vectors[op["values_at"] + 1])
        for i in range(0, width, LANES):
            store(values, i, subtract(zero, larger(negated_high, subtract(zero, larger(low, load(values, i))))))


@kernel
def _layer_norm(op: Operation, model: Model, row: Floats, out: Floats) -> None:
    width, total, squares = op["inputs"], splat(0.0), splat(0.0)
    for i in range(0, width, LANES):
        total = add(total, load(row, i))
    mean = splat(sum_lanes(total) / width)
    for i in range(0, width, LANES):
        centred = subtract(load(row, i), mean)
        squares = fma(centred, centred, squares)
    factor, gains = splat(1 / math.sqrt(sum_lanes(squares) / width + op["epsilon"])), model.vectors[op["vector"] :]
    for i in range(0, width, LANES):
        store(out, i, fma(multiply(subtract(load(row, i), mean), factor), load(gains, i), load(gains, width + i)))


@kernel
def _gelu(op: Operation, product: Floats, out: Floats) -> None:
    if op["gates_at"] == ABSENT:
        for i in range(0, op["inputs"], LANES):
            store(out, i, gelu_tanh(load(product, i)))
    else:
        for i in range(0, op["inputs"], LANES):
            store(out, i, multiply(load(product, i), gelu_tanh(load(product, op["gates_at"] + i))))


@kernel
def run_for_token(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    kind, width, product = op["kind"], op["inputs"], scratch.product[token * op["result_width"] :]
    if kind == CLAMP:
        _clamp(op, model, product[op["first_output"] :], op["outputs"])
        return
    residual = batch.hidden[token * width :]
    if kind == GELU:
        _gelu(op, product, private)
    elif kind == CLAMPED_RMS_NORM:
        rms_norm(op, model, op["vector"], width, residual, 0, private, 0)
    elif kind == CLAMPED_MERGE:
        merge_partials(op, model, batch, scratch, token, private)
    else:
        _layer_norm(op, model, residual, private)
    if kind == LAYER_NORM_IN_PLACE:
        for i in range(0, width, LANES):
            store(residual, i, load(private, i))
            store(private, i, multiply(load(private, i), load(model.vectors, op["vector"] + 2 * width + i)))
    _clamp(op, model, private, width)
    set_input(op, model, scratch, token, private, private)
