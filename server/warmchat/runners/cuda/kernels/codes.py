"""Loads a quantised matrix's codes and factors, as `matrix.py` packs them. A weight is `level(code) * scale + offset`.

Codes lie in chunks of eight 16-bit words: field `p` of word `h` holds the chunk's weight `8 * p + h`. So one shift
gives eight neighbouring weights, in the order in which a tensor core's threads take them.

Codes that are narrower than their fields are stored as one or two bit planes, end to end in each row. In a plane,
neighbouring chunks share their words, and each has the next few bits of every field.

`factors` has a group's scale and offset as two float16 in one int32. If there are `steps`, it has a block's as two
float32, and `steps` has a byte for each group, which multiplies them.
"""

import triton
import triton.language as tl

from warmchat.models.quantise import gpu_format

STEPPED_BLOCK = tl.constexpr(gpu_format.STEPPED_BLOCK)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    return tl.load(pointers) if EVEN else tl.load(pointers, inside, other=0)


@triton.jit
def half_of(words: tl.tensor, HALF: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return (words >> 16 * HALF).to(tl.int16).to(TYPE, bitcast=True).to(tl.float32)


@triton.jit
def level(codes: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """`levels` has a byte for each of the 16 codes, in four words."""
    is_odd_word = (codes & 4) != 0
    low = tl.where(is_odd_word, tl.load(levels + 1), tl.load(levels))
    high = tl.where(is_odd_word, tl.load(levels + 3), tl.load(levels + 2))
    return (tl.where(codes < 8, low, high) >> (codes & 3) * 8) & 255


@triton.jit
def load_words(
    codes: tl.tensor,
    outputs: tl.tensor,
    at: tl.tensor,  # which of a row's words are wanted, as if the codes filled their fields
    inputs: tl.tensor,
    WORDS: tl.constexpr,  # in a chunk, by the type that `codes` points to
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    chunks = inputs // (128 // BITS)
    inside = at < chunks * WORDS
    if CODE_BITS == BITS:
        words = load(codes + outputs * (chunks * WORDS) + at, inside, EVEN)
    else:
        LOW: tl.constexpr = 2 if CODE_BITS < 4 else 4
        HIGH: tl.constexpr = CODE_BITS - LOW
        low_words, high_words = (chunks * LOW + BITS - 1) // BITS * WORDS, (chunks * HIGH + BITS - 1) // BITS * WORDS
        rows = codes + outputs * (low_words + high_words)
        words = _load_plane(rows, at, inside, WORDS, BITS, LOW, EVEN)
        if HIGH > 0:
            words |= _load_plane(rows + low_words, at, inside, WORDS, BITS, HIGH, EVEN) << LOW
    return words


@triton.jit
def _load_plane(
    rows: tl.tensor,
    at: tl.tensor,
    inside: tl.tensor,
    WORDS: tl.constexpr,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    EVEN: tl.constexpr,
) -> tl.tensor:
    SHARING: tl.constexpr = BITS // WIDTH
    MASK: tl.constexpr = (2**32 - 1) // (2**BITS - 1) * (2**WIDTH - 1)
    stored = load(rows + (at // (SHARING * WORDS) * WORDS + at % WORDS), inside, EVEN)
    return (stored.to(tl.int32) >> at // WORDS % SHARING * WIDTH) & MASK


@triton.jit
def load_factors(
    factors: tl.tensor,
    steps: tl.tensor,
    outputs: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and the offsets of these groups, in float32."""
    at, inside = outputs * (inputs // GROUP) + groups, groups < inputs // GROUP
    if steps is None:
        pairs = load(factors + at, inside, EVEN)
        scales, offsets = half_of(pairs, 0, tl.float16), half_of(pairs, 1, tl.float16)
    else:
        blocks = factors + 2 * (outputs * (inputs // STEPPED_BLOCK) + groups // (STEPPED_BLOCK // GROUP))
        own = load(steps + at, inside, EVEN).to(tl.int32)
        scales = load(blocks, inside, EVEN) * (own if STEP_BITS == 8 else own & 15)
        offsets = load(blocks + 1, inside, EVEN) * (own if STEP_BITS == 8 else own >> 4 & 15)
    return scales, offsets
