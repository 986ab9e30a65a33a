"""Several residual streams (see `StreamsSpec`), and the n-gram embeddings that are added to them (`NgramsSpec`).

The streams lie in `Scratch.streams`. `Batch.hidden` then holds only the input of the next block.
"""

import math

from warmchat.runners.cpu.kernels.activations import silu, times_sigmoid
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm, token_of
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import LANES
from warmchat.runners.cpu.kernels.vector import add, fma, load, multiply, splat, store, sum_lanes

LEAST_SIMILARITY = 1e-6  # in size, before its root is taken


@kernel
def start_streams(op: Operation, batch: Batch, scratch: Scratch, token: int) -> None:
    width, streams = op["inputs"] // op["streams"], scratch.streams[token]
    for at in range(0, op["inputs"], width):
        for i in range(0, width, LANES):
            store(streams, at + i, load(batch.hidden, token * width + i))


@kernel
def norm_streams(op: Operation, model: Model, batch: Batch, scratch: Scratch, row: int) -> None:
    width, streams = op["inputs"] // op["streams"], scratch.streams[token_of(op, batch, row)]
    for at in range(0, op["inputs"], width):
        rms_norm(op, model, op["vector"] + at, width, streams, at, scratch.normed_streams[row], at)


@kernel
def activate_mix(op: Operation, scratch: Scratch, row: int, out: Floats) -> None:
    """Make the input of the mix's up projection, and keep each stream's share of the block's output."""
    result = scratch.product[row * op["result_width"] :]
    for i in range(0, op["inputs"], LANES):
        store(out, i, silu(load(result, i)))
    for stream in range(0 if op["gates_at"] == ABSENT else op["streams"]):
        scratch.stream_shares[row, stream] = 2 / (1 + math.exp(-result[op["gates_at"] + stream]))


@kernel
def mix_streams(op: Operation, batch: Batch, scratch: Scratch, row: int) -> None:
    width, normed, gates = (
        op["inputs"] // op["streams"],
        scratch.normed_streams[row],
        scratch.product[row * op["inputs"] :],
    )
    mixed, share = batch.hidden[token_of(op, batch, row) * width :], splat(1 / op["streams"])
    for i in range(0, width, LANES):
        total = splat(0.0)
        for at in range(i, op["inputs"], width):
            total = add(total, times_sigmoid(load(normed, at), load(gates, at)))
        store(mixed, i, multiply(total, share))


@kernel
def add_to_streams(op: Operation, scratch: Scratch, token: int) -> None:
    width, streams = op["inputs"] // op["streams"], scratch.streams[token]
    for stream in range(op["streams"]):
        share, at = splat(scratch.stream_shares[token, stream]), stream * width
        for i in range(0, width, LANES):
            store(streams, at + i, fma(load(scratch.product, token * width + i), share, load(streams, at + i)))


@kernel
def gate_ngrams(op: Operation, model: Model, scratch: Scratch, token: int, query: Floats) -> None:
    """Add the gated value to each stream, and leave it normed in place of that stream's key, for the convolution.

    The gains are the keys', the streams' and the gated values'.
    """
    total, width, gains = op["inputs"], op["inputs"] // op["streams"], op["vector"]
    row, streams = scratch.product[token * op["result_width"] :], scratch.streams[token]
    for at in range(0, total, width):
        rms_norm(op, model, gains + at, width, row, at, row, at)
        rms_norm(op, model, gains + total + at, width, streams, at, query, 0)
        products = splat(0.0)
        for i in range(0, width, LANES):
            products = fma(load(row, at + i), load(query, i), products)
        similarity = sum_lanes(products) / math.sqrt(width)
        root = math.copysign(math.sqrt(max(abs(similarity), LEAST_SIMILARITY)), similarity)
        gate = splat(1 / (1 + math.exp(-root)))
        for i in range(0, width, LANES):
            gated = multiply(load(row, total + i), gate)
            store(row, at + i, gated)
            store(streams, at + i, add(load(streams, at + i), gated))
        rms_norm(op, model, gains + 2 * total + at, width, row, at, row, at)


@kernel
def add_convolved(op: Operation, scratch: Scratch, token: int) -> None:
    streams = scratch.streams[token]
    for i in range(0, op["inputs"], LANES):
        store(streams, i, add(load(streams, i), load(scratch.product, token * op["result_width"] + i)))
