"""Latent attention (see `LatentSpec`), around the usual attention kernel.

Each head's two matrices are multiplied as experts are, with every token sent to every head.
"""

from warmchat.runners.cpu.kernels.activations import LOG2_E
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.kv_codes import write_kv, write_query
from warmchat.runners.cpu.kernels.layout import EXPERT, FIRST_ROW, ROW_COUNT, Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.matmul import set_input
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES, MATMUL_ROWS, PAGE
from warmchat.runners.cpu.kernels.vector import load, store


@kernel
def _row(batch: Batch, head: int, token: int) -> int:
    """Where a token's head lies in the input and the result of an EXPERT_MATMUL. Each head's rows start a tile."""
    tokens = len(batch.slots)
    return head * (tokens + -tokens % MATMUL_ROWS) + token


@kernel
def _rotate_into(op: Operation, source: Floats, rotation: Floats, out: Floats) -> None:
    half = op["rotated"] // 2
    step, partner = (2, 1) if op["is_interleaved"] else (1, half)
    for i in range(half):
        low, high, cosine, sine = source[i * step], source[i * step + partner], rotation[i], rotation[half + i]
        out[i], out[half + i] = low * cosine - high * sine, high * cosine + low * sine


@kernel
def write_latent(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int, key: Floats) -> None:
    slot, rank = batch.slots[token], op["key_size"] - op["rotated"]
    if slot >= 0:
        row = scratch.product[token * op["result_width"] + op["keys_at"] :]
        rms_norm(op, model, op["vector"], rank, row, 0, key, 0)
        _rotate_into(op, row[rank:], scratch.rotations[op["rope"], token], key[rank:])
        # The rotated part may be hundreds of times larger than the latent, so each has its own scale.
        head = model.pool[slot // PAGE, op["kv_start"] :]
        for is_value, first, size in ((True, 0, rank), (False, rank, op["rotated"])):
            write_kv(op, head, slot % PAGE, is_value, first, key[first:], size)


@kernel
def split_heads(
    op: Operation,
    model: Model,
    batch: Batch,
    scratch: Scratch,
    token: int,
    values: Floats,
    stride: int,
    private: Floats,
) -> None:
    """Make a token's heads, which lie `stride` apart in `values`, the input of an EXPERT_MATMUL."""
    for head in range(op["heads"]):
        set_input(op, model, scratch, _row(batch, head, token), values[head * stride :], private)
        if token == 0:
            group = scratch.groups[head]
            group[EXPERT], group[FIRST_ROW], group[ROW_COUNT] = head, _row(batch, head, 0), len(batch.slots)


@kernel
def finish_queries(op: Operation, batch: Batch, scratch: Scratch, token: int, private: Floats) -> None:
    """Join each head's query in the latent space with its rotated part, whose first one lies at `queries_at`."""
    rank, factor = op["key_size"] - op["rotated"], op["scale"] * LOG2_E
    row, rotation = (
        scratch.product[token * op["result_width"] + op["queries_at"] :],
        scratch.rotations[op["rope"], token],
    )
    for head in range(op["heads"]):
        _rotate_into(op, row[head * (op["queries_at"] + op["rotated"]) :], rotation, private)
        latent = scratch.expert_product[_row(batch, head, token) * rank :]
        for first, values, size in ((0, latent, rank), (rank, private, op["rotated"])):
            write_query(op, scratch, token * op["heads"] + head, first, values, size, factor)


@kernel
def join_heads(op: Operation, batch: Batch, scratch: Scratch, token: int, out: Floats) -> None:
    size = op["inputs"] // op["heads"]
    for head in range(op["heads"]):
        for i in range(0, size, LANES):
            store(out, head * size + i, load(scratch.expert_product, _row(batch, head, token) * size + i))
