"""The small steps between matrix products, each one launch. A token whose slot is negative writes to no page."""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.launch import wait_for_inputs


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
    qkv: tl.tensor,  # [token, HEADS + 2 * KV_HEADS, SIZE], with the stride given between tokens
    rotations: tl.tensor,  # [token, ROTATED]: cosines, then sines
    gains: tl.tensor,  # [HEADS + KV_HEADS, SIZE]
    queries: tl.tensor,  # [token, HEADS, SIZE]
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    NORM: tl.constexpr,  # None, "head", or "projection" for one norm over all query heads and one over all key heads
    NORM_VALUES: tl.constexpr,  # over each head, with no gains
    ROTATED: tl.constexpr,  # leading elements of a head that RoPE rotates
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 for a layer that reads another's KV
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    ALL_WIDTH: tl.constexpr,  # HEADS * SIZE, rounded up to a power of two
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Norm and rotate one head. A query goes to `queries`, and a key goes to its page along with its value."""
    wait_for_inputs(EARLY_LAUNCH)
    token, head, across = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    row, inside = qkv + token * stride, across < SIZE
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
        value = tl.load(row + (head + KV_HEADS) * SIZE + across, inside, other=0.0).to(tl.float32)
        if NORM_VALUES:
            value *= tl.rsqrt(tl.sum(value * value, 0) / SIZE + epsilon)
        tl.store(values + place, value.to(qkv.dtype.element_ty), inside)


@triton.jit
def _rms_norm(row: tl.tensor, gain: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon) * gain


@triton.jit
def add_and_norm(
    residual: tl.tensor,
    update: tl.tensor,  # None to leave the residual stream as it is
    update_gain: tl.tensor,  # None for no norm
    gain: tl.tensor,
    out: tl.tensor,
    update_scale: tl.tensor,
    sum_scale: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Add `update` to the `residual` stream in place, and write the sum to `out`. Each may be normed."""
    across = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * SIZE + across, across < SIZE
    if gain is not None:
        gains = tl.load(gain + across, inside, other=0.0)
    wait_for_inputs(EARLY_LAUNCH)
    total = tl.load(residual + at, inside, other=0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + at, inside, other=0.0).to(tl.float32)
        if update_gain is not None:
            added = _rms_norm(added, tl.load(update_gain + across, inside, other=0.0), epsilon, SIZE)
        total = (total + update_scale * added) * sum_scale
        tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    if gain is not None:
        total = _rms_norm(total, gains, epsilon, SIZE)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)
