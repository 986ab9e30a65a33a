"""Takes one token from the QKV matmul to attention: head norms, RoPE, and the write to its KV page."""

import math

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.kv_codes import spread_outliers, write_kv, write_query
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import LANES, PAGE
from warmchat.runners.cpu.kernels.vector import add, load, multiply, store, subtract


@kernel
def fill_rotations(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int) -> None:
    frequencies, half = model.frequencies[op["rope"], batch.rope_variants[token]], op["rotated"] // 2
    rotation = scratch.rotations[op["rope"], token]
    for i in range(half):
        # The angle is rounded to float32 as transformers rounds it, which matters at far positions.
        angle = np.float64(np.float32(batch.rope_positions[token, model.rope_axes[op["rope"], i]]) * frequencies[i])
        rotation[i], rotation[half + i] = math.cos(angle) * op["scale"], math.sin(angle) * op["scale"]


@kernel
def rotate(qkv: Floats, start: int, rotation: Floats, half: int) -> None:
    for i in range(0, half - LANES + 1, LANES):
        cosine, sine = load(rotation, i), load(rotation, half + i)
        low, high = load(qkv, start + i), load(qkv, start + half + i)
        store(qkv, start + i, subtract(multiply(low, cosine), multiply(high, sine)))
        store(qkv, start + half + i, add(multiply(high, cosine), multiply(low, sine)))
    for i in range(half - half % LANES, half):
        first, second = qkv[start + i], qkv[start + half + i]
        qkv[start + i] = first * rotation[i] - second * rotation[half + i]
        qkv[start + half + i] = second * rotation[i] + first * rotation[half + i]


@kernel
def _norm_heads(op: Operation, model: Model, qkv: Floats) -> None:
    """The gains of queries, keys and values lie in that order."""
    gains = op["vector"]
    for part in range(op["normed_parts"]):
        start, heads = (0, op["keys_at"], op["values_at"])[part], op["key_heads"] if part else op["heads"]
        width = (heads if op["norm_all_heads"] else 1) * op["key_size"]
        for at in range(start, start + heads * op["key_size"], width):
            rms_norm(op, model, gains, width, qkv, at, qkv, at)
        gains += width


@kernel
def rope_and_write_kv(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int) -> None:
    """Finish a token's queries, keys and values, and put each where attention reads it."""
    size, qkv = op["key_size"], scratch.product[token * op["result_width"] :]
    if op["vector"] != ABSENT:
        _norm_heads(op, model, qkv)
    for head in range(op["heads"] + op["key_heads"] * op["writes_kv"]):  # the queries, and then the keys
        start = head * size if head < op["heads"] else op["keys_at"] + (head - op["heads"]) * size
        if op["rope"] != ABSENT:
            rotate(qkv, start, scratch.rotations[op["rope"], token], op["rotated"] // 2)
        if op["is_int8"]:
            spread_outliers(qkv[start:], size)

    # The softmax uses powers of two, so its factor goes into the queries too.
    growth = 1 + model.growth_rate * math.log1p(batch.rope_positions[token, 0] // model.growth_period)
    group, factor = op["heads"] // op["key_heads"], op["scale"] * growth * LOG2_E
    for head in range(op["heads"]):
        row = (head // group * len(batch.slots) + token) * group + head % group
        write_query(op, scratch, row, 0, qkv[head * size :], size, factor)

    if batch.slots[token] < 0 or not op["writes_kv"]:
        return
    page, place = model.pool[batch.slots[token] // PAGE, op["kv_start"] :], batch.slots[token] % PAGE
    for kv_head in range(op["key_heads"]):
        for is_value in (False, True):
            source = qkv[(op["values_at"] if is_value else op["keys_at"]) + kv_head * size :]
            write_kv(op, page[kv_head * op["head_stride"] :], place, is_value, 0, source, size)
