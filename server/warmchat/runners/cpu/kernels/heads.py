"""Takes one token from the QKV matmul to attention: head norms, RoPE, and the write to its KV page."""

import math

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E
from warmchat.runners.cpu.kernels.attention import padded
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Halves, Model, Scratch
from warmchat.runners.cpu.kernels.norms import rms_norm
from warmchat.runners.cpu.kernels.operations import ABSENT, Operation
from warmchat.runners.cpu.kernels.target import LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import add, load, multiply, splat, store, store_halves, subtract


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
def write_by_token(head: Halves, place: int, values: Floats, size: int) -> None:
    """Write one token of a page's head that lies by token; see `LayerKv`."""
    for i in range(0, size, LANES):
        store_halves(head, (i // PANEL * PAGE + place) * PANEL + i % PANEL, 1, load(values, i))


@kernel
def rope_and_write_kv(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int) -> None:
    """Finish a token's queries, keys and values, and put each where attention reads it."""
    size, qkv = op["key_size"], scratch.product[token * op["result_width"] :]
    if op["vector"] != ABSENT:
        _norm_heads(op, model, qkv)
    if op["rope"] != ABSENT:
        rotation, half = scratch.rotations[op["rope"], token], op["rotated"] // 2
        for head in range(op["heads"]):
            rotate(qkv, head * size, rotation, half)
        for head in range(op["key_heads"] * op["writes_kv"]):
            rotate(qkv, op["keys_at"] + head * size, rotation, half)

    # The softmax uses powers of two, so its factor goes into the queries too.
    growth = 1 + model.growth_rate * math.log1p(batch.rope_positions[token, 0] // model.growth_period)
    group, scale = op["heads"] // op["key_heads"], splat(op["scale"] * growth * LOG2_E)
    for kv_head in range(op["key_heads"]):
        source, target = kv_head * group * size, (kv_head * len(batch.slots) + token) * group * size
        for i in range(0, group * size, LANES):
            store(scratch.queries, target + i, multiply(load(qkv, source + i), scale))

    if batch.slots[token] < 0 or not op["writes_kv"]:
        return
    page, place = model.pool[batch.slots[token] // PAGE, op["kv_start"] :], batch.slots[token] % PAGE
    for kv_head in range(op["key_heads"]):
        stored, key = page[kv_head * op["head_stride"] :], qkv[op["keys_at"] + kv_head * size :]
        write_by_token(stored[op["values_start"] :], place, qkv[op["values_at"] + kv_head * size :], size)
        if op["keys_by_token"]:
            write_by_token(stored, place, key, size)
            continue
        column = place // PANEL * padded(size) * PANEL + place % PANEL
        for i in range(0, size, LANES):
            store_halves(stored, column + i * PANEL, PANEL, load(key, i))
