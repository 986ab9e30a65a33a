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
def rotated_head(
    head: tl.tensor,  # points to its elements
    gains: tl.tensor,  # points to as many, which multiply them first; or None
    rotation: tl.tensor,  # points to ROTATED // 2 cosines, and then the sines
    ROTATED: tl.constexpr,  # leading elements that RoPE rotates
    INTERLEAVED: tl.constexpr,  # each is rotated with its neighbour, and not with the one ROTATED // 2 away
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The head after its gains and RoPE, and the mean square that it had before. Both are float32."""
    across = tl.arange(0, WIDTH)
    own = tl.load(head + across, across < SIZE, other=0.0).to(tl.float32)
    mean_square = tl.sum(own * own, 0) / SIZE
    if gains is not None:
        own *= tl.load(gains + across, across < SIZE, other=0.0)
    if ROTATED > 0:
        is_rotated = across < ROTATED
        if INTERLEAVED:
            is_low, partners, angles = across % 2 == 0, across ^ 1, across // 2
        else:
            is_low = across < ROTATED // 2
            partners = tl.where(is_low, across + ROTATED // 2, across - ROTATED // 2)
            angles = tl.where(is_low, across, partners)
        partner = tl.load(head + partners, is_rotated, other=0.0).to(tl.float32)
        if gains is not None:
            partner *= tl.load(gains + partners, is_rotated, other=0.0)
        sine = tl.load(rotation + ROTATED // 2 + angles, is_rotated, other=0.0)
        own = own * tl.load(rotation + angles, is_rotated, other=1.0) + partner * tl.where(is_low, -sine, sine)
    return own, mean_square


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
    if NORM is not None:
        gains += head * SIZE
    if ROTATED > 0:
        rotations += token * ROTATED
    own, mean_square = rotated_head(row + head * SIZE, gains, rotations, ROTATED, False, SIZE, WIDTH)
    if NORM == "projection":
        count, everywhere = tl.where(head < HEADS, HEADS, KV_HEADS) * SIZE, tl.arange(0, ALL_WIDTH)
        first = tl.where(head < HEADS, 0, HEADS * SIZE)
        projection = tl.load(row + first + everywhere, everywhere < count, other=0.0).to(tl.float32)
        mean_square = tl.sum(projection * projection, 0) / count
    if NORM is not None:
        own *= tl.rsqrt(mean_square + epsilon)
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
def rope_and_write_latent(
    queries: tl.tensor,  # [token, HEADS, SIZE], with the strides given: the part of each head that RoPE rotates
    kv: tl.tensor,  # [token, RANK + SIZE], with the stride given: the latent, and then the key
    rotations: tl.tensor,
    gains: tl.tensor,  # of the latent's norm
    out: tl.tensor,  # [token, HEADS, SIZE]
    keys: tl.tensor,
    latents: tl.tensor,
    slots: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    kv_stride: tl.tensor,
    epsilon: tl.tensor,
    ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    RANK_WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Rotate one query head. The program after the last head writes the token's rotated key and normed latent."""
    wait_for_inputs(EARLY_LAUNCH)
    token, head, across = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    rotation, slot, row = rotations + token * ROTATED, tl.load(slots + token), kv + token * kv_stride
    if head < HEADS:
        own = queries + token * token_stride + head * head_stride
        query = rotated_head(own, None, rotation, ROTATED, INTERLEAVED, SIZE, WIDTH)[0]
        tl.store(out + (token * HEADS + head) * SIZE + across, query.to(out.dtype.element_ty), across < SIZE)
    elif slot >= 0:
        key = rotated_head(row + RANK, None, rotation, ROTATED, INTERLEAVED, SIZE, WIDTH)[0]
        key_at = _slot_at(slot, 0, SIZE, PAGE, PAGE_STRIDE) + across
        tl.store(keys + key_at, key.to(keys.dtype.element_ty), across < SIZE)
        dims = tl.arange(0, RANK_WIDTH)
        latent = tl.load(row + dims, dims < RANK, other=0.0).to(tl.float32)
        latent = _rms_norm(latent, tl.load(gains + dims, dims < RANK, other=0.0), epsilon, RANK)
        latent_at = _slot_at(slot, 0, RANK, PAGE, PAGE_STRIDE) + dims
        tl.store(latents + latent_at, latent.to(latents.dtype.element_ty), dims < RANK)


@triton.jit
def add_and_norm(
    residual: tl.tensor,  # [token, stream, SIZE]
    update: tl.tensor,  # likewise, or [token, SIZE] if IS_SHARED; None to leave the residual as it is
    update_gain: tl.tensor,  # None for no norm
    gates: tl.tensor,  # [token, stream], with the stride given: twice their sigmoids multiply the update; or None
    gain: tl.tensor,  # [stream, SIZE]
    out: tl.tensor,
    gate_stride: tl.tensor,
    update_scale: tl.tensor,
    sum_scale: tl.tensor,
    update_epsilon: tl.tensor,
    epsilon: tl.tensor,
    IS_SHARED: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Add `update` to one `residual` stream in place, and write the sum to `out`. Each may be normed."""
    token, stream, across = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    at, inside = (token * tl.num_programs(1) + stream) * SIZE + across, across < SIZE
    if gain is not None:
        gains = tl.load(gain + stream * SIZE + across, inside, other=0.0)
    wait_for_inputs(EARLY_LAUNCH)
    total = tl.load(residual + at, inside, other=0.0).to(tl.float32)
    if update is not None:
        added = tl.load(update + (token * SIZE + across if IS_SHARED else at), inside, other=0.0).to(tl.float32)
        if update_gain is not None:
            added = _rms_norm(added, tl.load(update_gain + across, inside, other=0.0), update_epsilon, SIZE)
        if gates is not None:
            added *= 2 * tl.sigmoid(tl.load(gates + token * gate_stride + stream).to(tl.float32))
        total = (total + update_scale * added) * sum_scale
        tl.store(residual + at, total.to(residual.dtype.element_ty), inside)
    if gain is not None:
        total = _rms_norm(total, gains, epsilon, SIZE)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


@triton.jit
def sum_streams(
    streams: tl.tensor,  # [token, STREAMS, SIZE]
    gates: tl.tensor,  # likewise: their sigmoids multiply the streams
    out: tl.tensor,  # [token, SIZE]
    STREAMS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (token * STREAMS + stream) * SIZE + columns
        gate = tl.sigmoid(tl.load(gates + at, columns < SIZE, other=0.0).to(tl.float32))
        total += gate * tl.load(streams + at, columns < SIZE, other=0.0).to(tl.float32)
    tl.store(out + token * SIZE + columns, total.to(out.dtype.element_ty), columns < SIZE)
