"""The recurrent mixers, for a ragged batch: a short causal convolution, and a gated delta net or Mamba2.

States are float32, and lie in slots. A segment starts from its source slot, or from zeros if that is negative. After
each token that has a target slot the state is saved there, which is how draft tokens and saved states get theirs.
"""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.activations import silu
from warmchat.runners.cuda.kernels.launch import wait_for_inputs

SEGMENT_FIELDS = tl.constexpr(3)  # first token, tokens, source slot
L2_EPSILON = tl.constexpr(1e-6)


@triton.jit
def convolve(
    inputs: tl.tensor,  # [token, CHANNELS], with the stride given
    input_gates: tl.tensor,  # likewise, or None
    output_gates: tl.tensor,
    taps: tl.tensor,  # [TAPS + 1, CHANNELS]: the last row is the bias
    segments: tl.tensor,
    targets: tl.tensor,
    states: tl.tensor,  # [slot, TAPS - 1, CHANNELS], with SLOT_STRIDE between slots: the last inputs
    out: tl.tensor,  # [token, CHANNELS]
    stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    HAS_SILU: tl.constexpr,
    TOKENS: tl.constexpr,  # at a time; at least TAPS - 1, so that only the first tile reads the state
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    fields = segments + tl.program_id(0) * SEGMENT_FIELDS
    start, count, source = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2).to(tl.int64)
    channels = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    for first in range(0, count, TOKENS):
        places = (first + tl.arange(0, TOKENS))[:, None]
        inside = (places < count) & (channels < CHANNELS)
        total = tl.zeros([TOKENS, BLOCK], tl.float32) + tl.load(taps + TAPS * CHANNELS + channels, channels < CHANNELS)
        window = ()
        for tap in tl.static_range(TAPS):
            earlier = places + tap - (TAPS - 1)
            at, is_input = (start + earlier) * stride + channels, inside & (earlier >= 0)
            values = tl.load(inputs + at, is_input, other=0.0).to(tl.float32)
            if input_gates is not None:
                values *= tl.load(input_gates + at, is_input, other=0.0).to(tl.float32)
            saved = states + source * SLOT_STRIDE + (places + tap) * CHANNELS + channels
            values += tl.load(saved, inside & (earlier < 0) & (source >= 0), other=0.0)
            total += values * tl.load(taps + tap * CHANNELS + channels, channels < CHANNELS, other=0.0)
            window = window + (values,)  # type: ignore[assignment]  # noqa: RUF005 (Triton cannot compile a starred tuple)

        tl.debug_barrier()  # a target may be the source, which other threads are reading
        target = tl.load(targets + start + places, places < count, other=-1).to(tl.int64)
        for tap in tl.static_range(TAPS - 1):
            tl.store(states + target * SLOT_STRIDE + tap * CHANNELS + channels, window[tap + 1], inside & (target >= 0))
        if HAS_SILU:
            total = silu(total)
        if output_gates is not None:
            total *= tl.load(output_gates + (start + places) * stride + channels, inside, other=0.0).to(tl.float32)
        tl.store(out + (start + places) * CHANNELS + channels, total.to(out.dtype.element_ty), inside)


@triton.jit
def scan(
    queries: tl.tensor,  # [token, KEY_HEADS, KEY_SIZE], with CHANNELS between tokens
    keys: tl.tensor,
    values: tl.tensor,  # [token, HEADS, VALUE_SIZE], likewise
    steps: tl.tensor,  # [token, HEADS], with the stride given
    strengths: tl.tensor,  # likewise for a delta net, and None for Mamba2
    constants: tl.tensor,  # [decay rate, bias of the step, and for Mamba2 the share of a value that skips; HEADS]
    segments: tl.tensor,
    targets: tl.tensor,
    states: tl.tensor,  # [slot, HEADS, VALUE_SIZE, KEY_SIZE], with SLOT_STRIDE between slots
    out: tl.tensor,  # [token, HEADS, VALUE_SIZE]
    stride: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,  # KEY_SIZE, rounded up to a power of two
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,  # of a head's values
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Token by token, with the state in registers."""
    wait_for_inputs(EARLY_LAUNCH)
    fields, head = segments + tl.program_id(0) * SEGMENT_FIELDS, tl.program_id(1)
    start, count, source = tl.load(fields), tl.load(fields + 1), tl.load(fields + 2).to(tl.int64)
    if count == 0:
        return
    rows, dims = (tl.program_id(2) * BLOCK + tl.arange(0, BLOCK))[:, None], tl.arange(0, KEY_WIDTH)[None, :]
    is_value, is_key = rows < VALUE_SIZE, dims < KEY_SIZE
    key_at, value_at = head // (HEADS // KEY_HEADS) * KEY_SIZE + dims, head * VALUE_SIZE + rows
    states += value_at * KEY_SIZE + dims
    state = tl.load(states + source * SLOT_STRIDE, is_value & is_key & (source >= 0), other=0.0)
    tl.debug_barrier()  # a target may be the source, which other threads are reading
    rate, step_bias = tl.load(constants + head), tl.load(constants + HEADS + head)

    for token in tl.range(start, start + count, num_stages=3):
        query = tl.load(queries + token * CHANNELS + key_at, is_key, other=0.0).to(tl.float32)
        key = tl.load(keys + token * CHANNELS + key_at, is_key, other=0.0).to(tl.float32)
        value = tl.load(values + token * CHANNELS + value_at, is_value, other=0.0).to(tl.float32)
        target = tl.load(targets + token).to(tl.int64)
        step = _softplus(tl.load(steps + token * stride + head).to(tl.float32) + step_bias)
        state *= tl.exp(-rate * step)
        if strengths is None:
            state += value * step * key
            result = tl.sum(state * query, 1, keep_dims=True) + value * tl.load(constants + 2 * HEADS + head)
        else:  # write only what the state does not recall for this key already
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + L2_EPSILON)
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + L2_EPSILON) * KEY_SIZE)
            strength = tl.sigmoid(tl.load(strengths + token * stride + head).to(tl.float32))
            state += (value - tl.sum(state * key, 1, keep_dims=True)) * strength * key
            result = tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + token * HEADS * VALUE_SIZE + value_at, result.to(out.dtype.element_ty), is_value)
        tl.store(states + target * SLOT_STRIDE, state, is_value & is_key & (target >= 0))


@triton.jit
def _softplus(value: tl.tensor) -> tl.tensor:
    """Far below 0 it is the exponential itself, which adding 1 would round away."""
    small = tl.exp(-tl.abs(value))
    return tl.maximum(value, 0.0) + tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))


@triton.jit
def gated_norm(
    values: tl.tensor,  # [token, group, SIZE]
    gates: tl.tensor,  # likewise, with the stride given
    gains: tl.tensor,  # [group, SIZE]
    out: tl.tensor,
    stride: tl.tensor,
    epsilon: tl.tensor,
    GATES_FIRST: tl.constexpr,  # Mamba2 gates and then norms, and a delta net norms and then gates
    IS_SIGMOID: tl.constexpr,  # in place of SiLU
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    wait_for_inputs(EARLY_LAUNCH)
    token, inside = tl.program_id(0), tl.arange(0, WIDTH) < SIZE
    columns = tl.program_id(1) * SIZE + tl.arange(0, WIDTH)
    at = token * tl.num_programs(1) * SIZE + columns
    value = tl.load(values + at, inside, other=0.0).to(tl.float32)
    gate = tl.load(gates + token * stride + columns, inside, other=0.0).to(tl.float32)
    gated = value * (tl.sigmoid(gate) if IS_SIGMOID else silu(gate))
    measured = gated if GATES_FIRST else value
    result = gated * tl.rsqrt(tl.sum(measured * measured, 0) / SIZE + epsilon) * tl.load(gains + columns, inside)
    tl.store(out + at, result.to(out.dtype.element_ty), inside)
