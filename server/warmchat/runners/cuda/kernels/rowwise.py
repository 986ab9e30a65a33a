"""The small steps between matrix products, each one launch. A row whose slot is negative writes to no page."""

import triton
import triton.language as tl


@triton.jit
def _slot_at(
    slot: tl.tensor, kv_head: tl.tensor, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr
) -> tl.tensor:
    return (slot // PAGE).to(tl.int64) * PAGE_STRIDE + (kv_head * PAGE + slot % PAGE) * SIZE


@triton.jit
def write_kv(
    new_keys: tl.tensor,  # [row, KV head, SIZE], with the strides given
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    row, kv_head, across = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    slot = tl.load(slots + row)
    if slot >= 0:
        place, inside = _slot_at(slot, kv_head, SIZE, PAGE, PAGE_STRIDE) + across, across < SIZE
        key = tl.load(new_keys + row * key_row_stride + kv_head * key_head_stride + across, inside)
        value = tl.load(new_values + row * value_row_stride + kv_head * value_head_stride + across, inside)
        tl.store(keys + place, key, inside)
        tl.store(values + place, value, inside)


@triton.jit
def place_heads(
    qkv: tl.tensor,  # [row, HEADS + 2 * KV_HEADS, SIZE]
    rotations: tl.tensor,  # [row, SIZE]: cosines, then sines
    gains: tl.tensor,  # [2, SIZE], for queries and for keys
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    NORMED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    """Norm and rotate one head. A query stays where it is, and a key goes to its page along with its value."""
    row, head, half = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH // 2)
    source, inside = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE + half, half < SIZE // 2
    low = tl.load(source, inside, other=0.0).to(tl.float32)
    high = tl.load(source + SIZE // 2, inside, other=0.0).to(tl.float32)
    if NORMED:
        gain = gains + tl.where(head < HEADS, 0, SIZE) + half
        factor = tl.rsqrt(tl.sum(low * low + high * high, 0) / SIZE + epsilon)
        low *= factor * tl.load(gain, inside, other=0.0).to(tl.float32)
        high *= factor * tl.load(gain + SIZE // 2, inside, other=0.0).to(tl.float32)
    cos = tl.load(rotations + row * SIZE + half, inside, other=0.0)
    sin = tl.load(rotations + row * SIZE + SIZE // 2 + half, inside, other=0.0)
    first, second = (low * cos - high * sin).to(qkv.dtype.element_ty), (high * cos + low * sin).to(qkv.dtype.element_ty)
    slot = tl.load(slots + row)
    if head < HEADS:
        tl.debug_barrier()  # in place, and threads may hold copies of one another's elements
        tl.store(source, first, inside)
        tl.store(source + SIZE // 2, second, inside)
    elif slot >= 0:
        place = _slot_at(slot, head - HEADS, SIZE, PAGE, PAGE_STRIDE) + half
        tl.store(keys + place, first, inside)
        tl.store(keys + place + SIZE // 2, second, inside)
        tl.store(values + place, tl.load(source + KV_HEADS * SIZE, inside), inside)
        tl.store(values + place + SIZE // 2, tl.load(source + KV_HEADS * SIZE + SIZE // 2, inside), inside)


@triton.jit
def add_and_norm(
    stream: tl.tensor,
    change: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add `change` to the residual `stream` in place, and write the sum's RMS norm to `out`."""
    across = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * SIZE + across, across < SIZE
    total = tl.load(stream + at, inside, other=0.0).to(tl.float32) + tl.load(change + at, inside, other=0.0).to(
        tl.float32
    )
    factor = tl.rsqrt(tl.sum(total * total, 0) / SIZE + epsilon)
    tl.store(stream + at, total.to(stream.dtype.element_ty), inside)
    normed = total * factor * tl.load(gain + across, inside, other=0.0).to(tl.float32)
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


@triton.jit
def gate(gate_and_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, across = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = gate_and_up + row * 2 * SIZE + across, across < SIZE
    gated = tl.load(source, inside, other=0.0).to(tl.float32)
    result = gated * tl.sigmoid(gated) * tl.load(source + SIZE, inside, other=0.0).to(tl.float32)
    tl.store(out + row * SIZE + across, result.to(out.dtype.element_ty), inside)
