"""The small steps between matrix products, each one launch. A token whose slot is negative writes to no page."""

import math

import triton
import triton.language as tl

GELU_SLOPE, GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi)), tl.constexpr(0.044715)


@triton.jit
def _slot_at(
    slot: tl.tensor, kv_head: tl.tensor, SIZE: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr
) -> tl.tensor:
    return (slot // PAGE).to(tl.int64) * PAGE_STRIDE + (kv_head * PAGE + slot % PAGE) * SIZE


@triton.jit
def write_kv(
    new_keys: tl.tensor,  # [token, KV head, SIZE], with the strides given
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
def rope_and_write_kv(
    qkv: tl.tensor,  # [token, HEADS + 2 * KV_HEADS, SIZE]
    rotations: tl.tensor,  # [token, ROTATED]: cosines, then sines
    gains: tl.tensor,  # [HEADS + KV_HEADS, SIZE]
    queries: tl.tensor,  # [token, HEADS, SIZE]
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    epsilon: tl.tensor,
    NORM: tl.constexpr,  # None, "head", or "projection" for one norm over all query heads and one over all key heads
    ROTATED: tl.constexpr,  # leading elements of a head that RoPE rotates
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,  # HEADS * SIZE, rounded up to a power of two
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> None:
    """Norm and rotate one head. A query goes to `queries`, and a key goes to its page along with its value."""
    token, head, across = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    row, inside = qkv + token * (HEADS + 2 * KV_HEADS) * SIZE, across < SIZE
    is_low, is_rotated = across < ROTATED // 2, across < ROTATED
    partners = tl.where(is_low, across + ROTATED // 2, across - ROTATED // 2)  # each element is rotated with another
    own = tl.load(row + head * SIZE + across, inside, other=0.0).to(tl.float32)
    partner = tl.load(row + head * SIZE + partners, is_rotated, other=0.0).to(tl.float32)
    if NORM is not None:
        if NORM == "head":
            mean_square = tl.sum(own * own, 0) / SIZE
        else:
            count, everywhere = tl.where(head < HEADS, HEADS, KV_HEADS) * SIZE, tl.arange(0, ALL_WIDTH)
            first = tl.where(head < HEADS, 0, HEADS * SIZE)
            projection = tl.load(row + first + everywhere, everywhere < count, other=0.0).to(tl.float32)
            mean_square = tl.sum(projection * projection, 0) / count
        factor = tl.rsqrt(mean_square + epsilon)
        own *= factor * tl.load(gains + head * SIZE + across, inside, other=0.0)
        partner *= factor * tl.load(gains + head * SIZE + partners, is_rotated, other=0.0)
    if ROTATED > 0:
        cosines = rotations + token * ROTATED + tl.where(is_low, across, partners)
        sine = tl.load(cosines + ROTATED // 2, is_rotated, other=0.0)
        own = own * tl.load(cosines, is_rotated, other=1.0) + partner * tl.where(is_low, -sine, sine)
    result, slot = own.to(qkv.dtype.element_ty), tl.load(slots + token)
    if head < HEADS:
        tl.store(queries + (token * HEADS + head) * SIZE + across, result, inside)
    elif slot >= 0:
        place = _slot_at(slot, head - HEADS, SIZE, PAGE, PAGE_STRIDE) + across
        tl.store(keys + place, result, inside)
        tl.store(values + place, tl.load(row + (head + KV_HEADS) * SIZE + across, inside), inside)


@triton.jit
def _rms_norm(
    row: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    across = tl.arange(0, WIDTH)
    return row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * tl.load(gain + across, across < SIZE, other=0.0)


@triton.jit
def add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,
    update_gain: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    NORM_UPDATE: tl.constexpr,
    NORM_SUM: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add `scale` times `update` to the `residual` stream in place, and write the sum to `out`. Each may be normed."""
    across = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * SIZE + across, across < SIZE
    added = tl.load(update + at, inside, other=0.0).to(tl.float32)
    if NORM_UPDATE:
        added = _rms_norm(added, update_gain, epsilon, SIZE, WIDTH)
    total = tl.load(residual + at, inside, other=0.0).to(tl.float32) + scale * added
    tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    if NORM_SUM:
        total = _rms_norm(total, gain, epsilon, SIZE, WIDTH)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


@triton.jit
def gate(gate_and_up: tl.tensor, out: tl.tensor, GELU: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """SiLU, or GELU's tanh approximation, which is also a value times a sigmoid."""
    token, across = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source, inside = gate_and_up + token * 2 * SIZE + across, across < SIZE
    gated = tl.load(source, inside, other=0.0).to(tl.float32)
    argument = gated * GELU_SLOPE * (1 + GELU_CUBIC * gated * gated) if GELU else gated
    result = gated * tl.sigmoid(argument) * tl.load(source + SIZE, inside, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + across, result.to(out.dtype.element_ty), inside)
