"""The sampling of `sampling/sampler.py`, with the same noise, for a batch of rows and with no sorting."""

import triton
import triton.language as tl

# For each row, as int64: seed, position, top_k. Then as float64: temperature, top_p, and min_p as a margin in logits.
FIELDS = tl.constexpr(6)
LOWEST_RANK = tl.constexpr(-(2**31))


@triton.jit
def _rank(logits: tl.tensor) -> tl.tensor:
    """Integers in the same order as the floats."""
    bits = (logits + 0.0).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)


@triton.jit
def _load(row: tl.tensor, at: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(row + at, at < VOCABULARY, other=float("-inf")).to(tl.float32)


@triton.jit
def _real(draw: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(draw + field).to(tl.float64, bitcast=True)


@triton.jit
def _mass(
    row: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    inverse_temperature: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The weight of the tokens whose rank is at least `floor`. At an inverse temperature of 0, their number."""
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        logits = _load(row, first + tl.arange(0, BLOCK), VOCABULARY)
        counts = (_rank(logits) >= floor) & (logits > float("-inf"))
        total += tl.where(counts, tl.exp(tl.where(counts, logits - top, 0.0) * inverse_temperature), 0.0)
    return tl.sum(total, 0)


@triton.jit
def _highest_floor(
    row: tl.tensor,
    needed: tl.tensor,
    top: tl.tensor,
    inverse_temperature: tl.tensor,
    BITS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest threshold that keeps the `needed` mass, found one bit at a time."""
    floor, step = tl.full([], LOWEST_RANK, tl.int64), tl.full([], 2**31, tl.int64)
    for _ in range(BITS):
        floor += tl.where(_mass(row, floor + step, top, inverse_temperature, VOCABULARY, BLOCK) >= needed, step, 0)
        step = step >> 1
    return floor


@triton.jit
def find_floors(
    logits: tl.tensor,
    draws: tl.tensor,
    tops: tl.tensor,  # each row's highest logit, or NaN if any of its logits is NaN
    floors: tl.tensor,
    BITS: tl.constexpr,  # leading bits of a float32 that the logits' own type can fill
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, draw = logits + index.to(tl.int64) * VOCABULARY, draws + index * FIELDS
    highest, broken = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCABULARY, BLOCK):
        block = _load(row, first + tl.arange(0, BLOCK), VOCABULARY)
        highest, broken = tl.maximum(highest, block), broken | (block != block).to(tl.int32)
    top = tl.max(highest, 0)
    top_k, temperature, top_p = tl.load(draw + 2), _real(draw, 3), _real(draw, 4)
    floor = tl.full([], LOWEST_RANK, tl.int64)
    if temperature > 0:
        if (top_k > 0) & (top_k < VOCABULARY):
            floor = _highest_floor(row, top_k.to(tl.float32), top, 0.0, BITS, VOCABULARY, BLOCK)
        if top_p < 1:
            inverse_temperature = 1 / tl.maximum(temperature.to(tl.float32), 1e-30)
            needed = tl.maximum(
                top_p.to(tl.float32) * _mass(row, floor, top, inverse_temperature, VOCABULARY, BLOCK), 1e-30
            )
            floor = tl.maximum(floor, _highest_floor(row, needed, top, inverse_temperature, BITS, VOCABULARY, BLOCK))
    tl.store(tops + index, tl.where(tl.max(broken, 0) > 0, float("nan"), top))
    tl.store(floors + index, floor)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


@triton.jit
def _draw(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return _mix(key + (index + 1).to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64))


@triton.jit
def best_of_blocks(
    logits: tl.tensor,
    draws: tl.tensor,
    tops: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,  # [row, block]
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, block = tl.program_id(0), tl.program_id(1)
    draw, at = draws + index * FIELDS, block * BLOCK + tl.arange(0, BLOCK)
    own = _load(logits + index.to(tl.int64) * VOCABULARY, at, VOCABULARY)
    score, temperature = own.to(tl.float64) - tl.load(tops + index).to(tl.float64), _real(draw, 3)
    if temperature > 0:
        key = _draw(_mix(tl.load(draw).to(tl.uint64, bitcast=True)), tl.load(draw + 1))
        uniform = ((_draw(key, at) >> 12).to(tl.int64).to(tl.float64) + 0.5) * 2.0**-52
        allowed = (_rank(own) >= tl.load(floors + index)) & (-score <= _real(draw, 5))
        score = tl.where(allowed, score / temperature - tl.log(-tl.log(uniform)), float("-inf"))
    best = tl.max(score, 0)
    tl.store(scores + index * tl.num_programs(1) + block, best)
    # A row of NaN still gets a real token, as the next step may already be using it.
    tl.store(tokens + index * tl.num_programs(1) + block, tl.min(tl.where(score == best, at, VOCABULARY - 1), 0))
