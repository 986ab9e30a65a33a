"""Inputs that a token has for each layer: Gemma 4's, which gate one more small MLP, and an image's deep embeddings."""

from warmchat.runners.cpu.kernels.activations import activate
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES
from warmchat.runners.cpu.kernels.vector import add, load, multiply, splat, store


@kernel
def mix_layer_inputs(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    """Average each layer's own embedding with its normed part of the last matmul's result."""
    width, inputs = op["inputs"], batch.layer_inputs[token]
    for at in range(0, op["result_width"], width):
        rms_norm(op, model, op["vector"], width, scratch.product, token * op["result_width"] + at, private, 0)
        for i in range(0, width, LANES):
            store(inputs, at + i, multiply(add(load(private, i), load(inputs, at + i)), splat(0.5**0.5)))


@kernel
def gate_layer_input(op: Operation, batch: Batch, scratch: Scratch, token: int, out: Floats) -> None:
    for i in range(0, op["inputs"], LANES):
        gate = load(scratch.product, token * op["inputs"] + i)
        store(out, i, activate(op["epilogue"], gate, load(batch.layer_inputs[token], op["values_at"] + i), 0.0))


@kernel
def add_layer_input(op: Operation, batch: Batch, token: int) -> None:
    inputs, hidden = batch.layer_inputs[token, op["values_at"] :], batch.hidden[token * op["inputs"] :]
    for i in range(0, op["inputs"], LANES):
        store(hidden, i, add(load(hidden, i), load(inputs, i)))
