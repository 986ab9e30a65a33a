"""Takes one token from the QKV matmul to attention: head norms, RoPE, and the write to its KV page."""

import math

import numpy as np

from warmchat.runners.cpu.kernels.activations import LOG2_E
from warmchat.runners.cpu.kernels.jit import kernel
from warmchat.runners.cpu.kernels.layout import Batch, Floats, Model, Scratch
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
        angle = np.float64(np.float32(batch.rope_positions[token]) * frequencies[i])
        rotation[i], rotation[half + i] = math.cos(angle) * op["scale"], math.sin(angle) * op["scale"]


@kernel
def _rotate(qkv: Floats, start: int, rotation: Floats, half: int) -> None:
    for i in range(0, half, LANES):
        cosine, sine = load(rotation, i), load(rotation, half + i)
        low, high = load(qkv, start + i), load(qkv, start + half + i)
        store(qkv, start + i, subtract(multiply(low, cosine), multiply(high, sine)))
        store(qkv, start + half + i, add(multiply(high, cosine), multiply(low, sine)))


@kernel
def _norm_heads(op: Operation, model: Model, qkv: Floats, start: int) -> None:
    """The gains of queries, keys and values lie in that order."""
    gains = op["vector"]
    for part in range(op["normed_parts"]):
        heads = op["key_heads"] if part else op["heads"]
        end = start + heads * op["key_size"]
        width = end - start if op["norm_all_heads"] else op["key_size"]
        for at in range(start, end, width):
            rms_norm(model, gains, width, qkv, at, qkv, at)
        gains, start = gains + width, end


@kernel
def rope_and_write_kv(op: Operation, model: Model, batch: Batch, scratch: Scratch, token: int) -> None:
    """Finish a token's queries, keys and values, and put each where attention reads it."""
    size, qkv, start = op["key_size"], scratch.product, token * op["result_width"]
    if op["vector"] != ABSENT:
        _norm_heads(op, model, qkv, start)
    if op["rope"] != ABSENT:
        for head in range(op["heads"] + op["key_heads"] * op["writes_kv"]):
            _rotate(qkv, start + head * size, scratch.rotations[op["rope"], token], op["rotated"] // 2)

    # The softmax uses powers of two, so its factor goes into the queries too.
    growth = 1 + model.growth_rate * math.log1p(batch.rope_positions[token] // model.growth_period)
    group, scale = op["heads"] // op["key_heads"], splat(op["scale"] * growth * LOG2_E)
    for kv_head in range(op["key_heads"]):
        source, target = start + kv_head * group * size, (kv_head * len(batch.slots) + token) * group * size
        for i in range(0, group * size, LANES):
            store(scratch.queries, target + i, multiply(load(qkv, source + i), scale))

    if batch.slots[token] < 0 or not op["writes_kv"]:
        return
    page, place = model.pool[batch.slots[token] // PAGE, op["kv_start"] :], batch.slots[token] % PAGE
    for kv_head in range(op["key_heads"]):
        key = start + (op["heads"] + kv_head) * size
        value = key + op["key_heads"] * size
        keys = kv_head * 2 * PAGE * size + place // PANEL * size * PANEL + place % PANEL
        values = (kv_head * 2 + 1) * PAGE * size + place * PANEL
        for i in range(0, size, LANES):
            store_halves(page, keys + i * PANEL, PANEL, load(qkv, key + i))
            store_halves(page, values + i // PANEL * PAGE * PANEL + i % PANEL, 1, load(qkv, value + i))
