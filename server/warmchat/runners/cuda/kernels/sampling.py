"""The sampling of `sampling/sampler.py`, with the same noise, for a batch of rows and with no sorting.

A token's gap is how far its logit lies below the row's highest, divided by the temperature. Its key is that gap as an
integer of 24 bits. `top_k` and `top_p` each give a highest key, found from two histograms of 12 bits: one pass over the
row for each, spread over the device. Their counts are integers, so the order of the additions changes nothing.
"""

import triton
import triton.language as tl

# For each row, as int64: seed, position, top_k, and then the search's state: the highest key that is allowed, the bin
# of the first histogram that holds the answer, and how much of that bin is needed. Then as float64: temperature, top_p,
# and the widest gap that min_p allows.
FIELDS = tl.constexpr(9)
TOP_K, HIGHEST_KEY, COARSE_BIN, NEEDED = tl.constexpr(2), tl.constexpr(3), tl.constexpr(4), tl.constexpr(5)
TEMPERATURE, TOP_P, WIDEST_GAP = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)

BINS = tl.constexpr(4096)
LAST_KEY = tl.constexpr(4096**2 - 1)
KEYS_PER_UNIT = tl.constexpr(2.0**18)  # so keys cover gaps up to 64. The noise spans 41, so no wider gap can win.
WEIGHT_UNIT = tl.constexpr(2.0**40)


@triton.jit
def _real(draw: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(draw + field).to(tl.float64, bitcast=True)


@triton.jit
def _gaps(logits: tl.tensor, tops: tl.tensor, draw: tl.tensor, at: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    row = tl.program_id(0)
    own = tl.load(logits + row.to(tl.int64) * VOCABULARY + at, at < VOCABULARY, other=float("-inf")).to(tl.float32)
    temperature = _real(draw, TEMPERATURE)
    divisor = tl.where(temperature > 0, tl.maximum(temperature.to(tl.float32), 1e-30), 1.0)
    return (tl.load(tops + row).to(tl.float32) - own) / divisor


@triton.jit
def _keys(gaps: tl.tensor) -> tl.tensor:
    scaled = gaps * KEYS_PER_UNIT
    return tl.where(scaled < LAST_KEY, scaled, LAST_KEY).to(tl.int32)


@triton.jit
def _is_searching(draw: tl.tensor, BY_COUNT: tl.constexpr) -> tl.tensor:
    is_set = tl.load(draw + TOP_K) > 0 if BY_COUNT else _real(draw, TOP_P) < 1
    return is_set & (_real(draw, TEMPERATURE) > 0)


@triton.jit
def count_keys(
    logits: tl.tensor,
    tops: tl.tensor,  # each row's highest logit
    draws: tl.tensor,
    histograms: tl.tensor,  # [row, BINS], all zeros
    BY_COUNT: tl.constexpr,  # for top_k each token counts as one, and for top_p as its probability
    FINE: tl.constexpr,  # the second histogram, of the keys within one bin of the first
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    draw = draws + row * FIELDS
    if _is_searching(draw, BY_COUNT):
        gaps = _gaps(logits, tops, draw, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), VOCABULARY)
        keys = _keys(gaps)
        counts = (keys < LAST_KEY) & (keys <= tl.load(draw + HIGHEST_KEY))
        if FINE:
            counts &= keys // BINS == tl.load(draw + COARSE_BIN)
        weights = tl.where(counts, 1.0 if BY_COUNT else tl.exp(-gaps) * WEIGHT_UNIT, 0.0).to(tl.int64)
        bins = keys % BINS if FINE else keys // BINS
        tl.atomic_add(histograms + row * BINS + bins, weights, weights > 0, sem="relaxed")


@triton.jit
def choose_bin(draws: tl.tensor, histograms: tl.tensor, BY_COUNT: tl.constexpr, FINE: tl.constexpr) -> None:
    """Find the first bin at which enough has been counted."""
    row = tl.program_id(0)
    draw = draws + row * FIELDS
    if _is_searching(draw, BY_COUNT):
        counts = tl.load(histograms + row * BINS + tl.arange(0, BINS))
        if FINE:
            needed = tl.load(draw + NEEDED)
        elif BY_COUNT:
            needed = tl.load(draw + TOP_K)
        else:
            needed = tl.maximum((_real(draw, TOP_P) * tl.sum(counts, 0).to(tl.float64)).to(tl.int64), 1)
        is_short = (tl.cumsum(counts, 0) < needed) & (tl.arange(0, BINS) < BINS - 1)
        found = tl.sum(is_short.to(tl.int64), 0)
        if FINE:
            tl.store(draw + HIGHEST_KEY, tl.load(draw + COARSE_BIN) * BINS + found)
        else:
            tl.store(draw + COARSE_BIN, found)
            tl.store(draw + NEEDED, needed - tl.sum(tl.where(is_short, counts, 0), 0))


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
    bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
    return bits ^ (bits >> 31)


@triton.jit
def _draw(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return _mix(key + (index + 1).to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64))


@triton.jit
def _gumbel_noise(bits: tl.tensor) -> tl.tensor:
    """In float32, as most cards are slow in float64. Draws near 1 decide most, so they go by their distance from it."""
    whole = (bits >> 12).to(tl.int64)
    uniform, rest = (whole.to(tl.float32) + 0.5) * 2.0**-52, ((2**52 - 1 - whole).to(tl.float32) + 0.5) * 2.0**-52
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4 + rest / 5))))
    return -tl.log(tl.where(rest < 1 / 16, series, -tl.log(uniform)))


@triton.jit
def best_of_blocks(
    logits: tl.tensor,
    tops: tl.tensor,
    draws: tl.tensor,
    noise_keys: tl.tensor,  # by token
    scores: tl.tensor,  # [row, block]
    tokens: tl.tensor,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0), tl.program_id(1)
    draw, at = draws + row * FIELDS, block * BLOCK + tl.arange(0, BLOCK)
    gaps = _gaps(logits, tops, draw, at, VOCABULARY)
    score = -gaps
    if _real(draw, TEMPERATURE) > 0:
        key = _draw(_mix(tl.load(draw).to(tl.uint64, bitcast=True)), tl.load(draw + 1))
        allowed = (_keys(gaps) <= tl.load(draw + HIGHEST_KEY)) & (gaps <= _real(draw, WIDEST_GAP).to(tl.float32))
        own_keys = tl.load(noise_keys + at, at < VOCABULARY, 0)
        score = tl.where(allowed, _gumbel_noise(_draw(key, own_keys)) - gaps, float("-inf"))
    best = tl.max(score, 0)
    tl.store(scores + row * tl.num_programs(1) + block, best)
    # A row of NaN still gets a real token, as the next step may already be using it.
    is_best = (score == best) & (at < VOCABULARY)
    tl.store(tokens + row * tl.num_programs(1) + block, tl.min(tl.where(is_best, at, VOCABULARY - 1), 0))
