"""Products with a matrix of floats or of codes, and with the matrices of chosen experts."""

import triton
import triton.language as tl

from warmchat.runners.cuda.kernels.activations import activate
from warmchat.runners.cuda.kernels.codes import half_of, level, load, load_factors, load_words
from warmchat.runners.cuda.kernels.launch import wait_for_inputs

# An integer below 2^24, read as a float32, is that integer times 2^-149. So a masked word needs no conversion.
# The inputs make up for part of that factor, and the scale for the rest.
INPUT_EXPONENT, SCALE_EXPONENT = tl.constexpr(100), tl.constexpr(49)


@triton.jit
def _times_floats(
    row: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> tl.tensor:
    EVEN: tl.constexpr = INPUTS % TILE_INPUTS == 0
    at = tl.arange(0, TILE_INPUTS)[None, :]
    weights += outputs[:, None] * INPUTS
    tile = load(weights + at, at < INPUTS, EVEN)
    wait_for_inputs(EARLY_LAUNCH)
    total = tile.to(tl.float32) * load(row + at, at < INPUTS, EVEN).to(tl.float32)
    for first in range(TILE_INPUTS, INPUTS, TILE_INPUTS):
        inside = first + at < INPUTS
        tile = load(weights + first + at, inside, EVEN)
        total += tile.to(tl.float32) * load(row + first + at, inside, EVEN).to(tl.float32)
    return tl.sum(total, 1)


@triton.jit
def _load_chunks(
    codes: tl.tensor,
    factors: tl.tensor,
    steps: tl.tensor,
    outputs: tl.tensor,
    chunks: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Codes as `[chunk, output, four int32]`, and scales and offsets as `[chunk, output]`."""
    at = chunks[:, None, None] * 4 + tl.arange(0, 4)[None, None, :]
    words = load_words(
        codes.to(tl.pointer_type(tl.int32)), outputs[None, :, None], at, INPUTS, 4, BITS, CODE_BITS, False
    )
    groups = chunks[:, None] // (GROUP * BITS // 128)
    scales, offsets = load_factors(factors, steps, outputs[None, :], groups, INPUTS, GROUP, STEP_BITS, False)
    return words, scales, offsets


@triton.jit
def _times_chunks(
    row: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    levels: tl.tensor,
    chunks: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Each chunk's codes are multiplied as they are, and its scale and offset are applied to the sums."""
    CHUNK: tl.constexpr = 128 // BITS
    input_pairs = row.to(tl.pointer_type(tl.int32)) + chunks[:, None, None] * (CHUNK // 2) + tl.arange(0, 4)
    products = tl.zeros(words.shape, tl.float32)
    sums = tl.zeros([chunks.shape[0], 1, 4], tl.float32)
    for field in tl.static_range(16 // BITS):
        both = tl.load(input_pairs + 4 * field, (chunks < INPUTS // CHUNK)[:, None, None], other=0)
        for half in tl.static_range(2):
            inputs = half_of(both, half, row.dtype.element_ty)
            products += _times_field(inputs, words, levels, 16 * half + BITS * field, BITS)
            sums += inputs
    return tl.sum(products, 2) * 2.0**SCALE_EXPONENT * scales + tl.sum(sums, 2) * offsets


@triton.jit
def _times_field(
    inputs: tl.tensor, words: tl.tensor, levels: tl.tensor, FIRST_BIT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    PLACE: tl.constexpr = 0 if levels is not None else FIRST_BIT if FIRST_BIT < 24 else FIRST_BIT - 8
    codes = (words >> (FIRST_BIT - PLACE)) & ((2**BITS - 1) << PLACE)
    if levels is not None:
        codes = level(codes, levels)
    return codes.to(tl.float32, bitcast=True) * (inputs * 2.0 ** (INPUT_EXPONENT - PLACE))


@triton.jit
def matvec(
    inputs: tl.tensor,  # [row, INPUTS]
    weights: tl.tensor,
    factors: tl.tensor,  # None for float weights
    steps: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    choices: tl.tensor,  # for each row of `out`, its expert, or -1; None for a matrix without experts
    out: tl.tensor,
    limit: tl.tensor,
    WIDTH: tl.constexpr,  # of a row of `out`
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
    REPEATS: tl.constexpr,  # rows of `out` for each row of `inputs`
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,  # 2 if the matrix has gates and then up projections, or else 1
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """One row at a time, without tensor cores. The first weights are fetched while the kernel before still runs."""
    block, slot = tl.program_id(0), tl.program_id(1)
    lanes, expert = tl.arange(0, TILE_OUTPUTS), 0
    if choices is not None:
        wait_for_inputs(EARLY_LAUNCH)
        expert = tl.load(choices + slot)
        if expert < 0:
            return
    column = tl.minimum(block * (TILE_OUTPUTS // HALVES) + lanes // HALVES, WIDTH - 1)
    outputs = ((expert * HALVES + lanes % HALVES) * WIDTH + column).to(tl.int64)
    row = inputs + slot // REPEATS * INPUTS
    if factors is None:
        result = _times_floats(row, weights, outputs, INPUTS, TILE_INPUTS, EARLY_LAUNCH)
    else:
        chunks = tl.arange(0, TILE_INPUTS * BITS // 128)
        words, scales, offsets = _load_chunks(
            weights, factors, steps, outputs, chunks, INPUTS, BITS, CODE_BITS, GROUP, STEP_BITS
        )
        wait_for_inputs(EARLY_LAUNCH)
        total = _times_chunks(row, words, scales, offsets, levels, chunks, INPUTS, BITS)
        for first in range(TILE_INPUTS, INPUTS, TILE_INPUTS):
            later = first * BITS // 128 + chunks
            words, scales, offsets = _load_chunks(
                weights, factors, steps, outputs, later, INPUTS, BITS, CODE_BITS, GROUP, STEP_BITS
            )
            total += _times_chunks(row, words, scales, offsets, levels, later, INPUTS, BITS)
        result = tl.sum(total, 0)
    if bias is not None:
        result += tl.load(bias + outputs).to(tl.float32)
    if HALVES == 2:
        gate, up = result.reshape(TILE_OUTPUTS // 2, 2).split()
        result = activate(gate, up, limit, ACTIVATION)
    elif ACTIVATION is not None:
        result = activate(result, result, limit, ACTIVATION)
    columns = block * (TILE_OUTPUTS // HALVES) + tl.arange(0, TILE_OUTPUTS // HALVES)
    tl.store(out + slot * WIDTH + columns, result.to(out.dtype.element_ty), columns < WIDTH)


@triton.jit
def _load_codes(
    codes: tl.tensor,
    factors: tl.tensor,
    steps: tl.tensor,
    outputs: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's 16-bit words, with the scale and the offset of each."""
    FIELDS: tl.constexpr = 16 // BITS
    GROUPS: tl.constexpr = TILE_INPUTS // GROUP
    at = tl.multiple_of(first // FIELDS, 8) + tl.arange(0, TILE_INPUTS // FIELDS)
    words = load_words(codes, outputs[:, None], at[None, :], inputs, 8, BITS, CODE_BITS, EVEN)
    groups = (first // GROUP + tl.arange(0, GROUPS))[None, :]
    scales, offsets = load_factors(factors, steps, outputs[:, None], groups, inputs, GROUP, STEP_BITS, EVEN)
    scales = tl.broadcast_to(scales[:, :, None], outputs.shape[0], GROUPS, GROUP // FIELDS)
    offsets = tl.broadcast_to(offsets[:, :, None], outputs.shape[0], GROUPS, GROUP // FIELDS)
    return words, scales.reshape(words.shape), offsets.reshape(words.shape)


@triton.jit
def _field(
    words: tl.tensor, scales: tl.tensor, offsets: tl.tensor, levels: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights in one field of the words, and which of the tile's inputs they multiply."""
    codes = (words.to(tl.int32) >> BITS * FIELD) & (2**BITS - 1)
    if levels is not None:
        codes = level(codes, levels)
    word = tl.arange(0, words.shape[1])
    at = tl.max_contiguous(tl.multiple_of(word // 8 * (128 // BITS) + word % 8, 8), 8) + 8 * FIELD
    return codes.to(tl.float32) * scales + offsets, at


@triton.jit
def _expert_tile(
    counts: tl.tensor, experts: tl.tensor, EXPERTS: tl.constexpr, TILE_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's expert, the first of that expert's members that it takes, and how many members there are."""
    each = tl.arange(0, EXPERTS)
    members = tl.load(counts + each, each < experts, other=0)
    tiles = (members + TILE_ROWS - 1) // TILE_ROWS
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32), 0)
    first = (tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0), 0)) * TILE_ROWS
    return expert, first, tl.sum(tl.where(each == expert, members, 0), 0)


@triton.jit(do_not_specialize=["tokens", "experts"])
def matmul(
    inputs: tl.tensor,  # [row, input]
    weights: tl.tensor,
    factors: tl.tensor,  # None for float weights
    steps: tl.tensor,
    levels: tl.tensor,
    bias: tl.tensor,
    counts: tl.tensor,  # see `experts.group_by_expert`; None for a matrix without experts
    members: tl.tensor,
    out: tl.tensor,  # [split, row, output]: each split of the inputs leaves its own sums
    tokens: tl.tensor,
    experts: tl.tensor,
    output_count: tl.tensor,
    input_count: tl.tensor,
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
    REPEATS: tl.constexpr,  # rows of `out` for each row of `inputs`
    EXPERTS: tl.constexpr,  # `experts`, rounded up to a power of two
    TILE_ROWS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    EVEN: tl.constexpr,  # the inputs fill their last tile
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """The weights are the left operand, which a tensor core can take from the registers that they are unpacked in."""
    wait_for_inputs(EARLY_LAUNCH)
    split, columns = tl.program_id(2), tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    outputs = tl.minimum(columns, output_count - 1).to(tl.int64)
    if counts is None:
        rows = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
        is_row = rows < tokens
    else:
        expert, first_member, count = _expert_tile(counts, experts, EXPERTS, TILE_ROWS)
        if count == 0:
            return
        outputs += expert * output_count
        is_row = first_member + tl.arange(0, TILE_ROWS) < count
        rows = tl.load(members + expert * tokens + first_member + tl.arange(0, TILE_ROWS), is_row, other=0)
    inputs += (tl.where(is_row, rows, 0) // REPEATS).to(tl.int64)[None, :] * input_count

    total = tl.zeros([TILE_OUTPUTS, TILE_ROWS], tl.float32)
    for first in range(split * TILE_INPUTS, input_count, tl.num_programs(2) * TILE_INPUTS):
        if factors is None:
            at = first + tl.arange(0, TILE_INPUTS)
            tile = load(weights + outputs[:, None] * input_count + at[None, :], (at < input_count)[None, :], EVEN)
            values = load(inputs + at[:, None], (at < input_count)[:, None], EVEN)
            total = tl.dot(tile, values, total, input_precision="ieee")
        else:
            words, scales, offsets = _load_codes(
                weights,
                factors,
                steps,
                outputs,
                first,
                input_count,
                BITS,
                CODE_BITS,
                GROUP,
                STEP_BITS,
                TILE_INPUTS,
                EVEN,
            )
            for field in tl.static_range(16 // BITS):
                tile, at = _field(words, scales, offsets, levels, field, BITS)
                values = load(inputs + first + at[:, None], (first + at < input_count)[:, None], EVEN)
                total = tl.dot(tile.to(values.dtype), values, total, input_precision="ieee")
    if bias is not None:
        total += tl.where(split == 0, tl.load(bias + outputs).to(tl.float32), 0.0)[:, None]
    places = (split * tokens + rows).to(tl.int64)[None, :] * output_count + columns[:, None]
    tl.store(out + places, total.to(out.dtype.element_ty), is_row[None, :] & (columns < output_count)[:, None])


@triton.jit(do_not_specialize=["row_count"])
def expand(
    codes: tl.tensor,
    factors: tl.tensor,
    steps: tl.tensor,
    levels: tl.tensor,
    indices: tl.tensor,  # the matrix's rows that are wanted, or None for all
    out: tl.tensor,  # [row, input]
    row_count: tl.tensor,
    input_count: tl.tensor,
    BITS: tl.constexpr,
    CODE_BITS: tl.constexpr,
    GROUP: tl.constexpr,
    STEP_BITS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    rows, first = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.program_id(1) * TILE_INPUTS
    outputs = tl.minimum(rows, row_count - 1)
    if indices is not None:
        outputs = tl.load(indices + outputs)
    words, scales, offsets = _load_codes(
        codes,
        factors,
        steps,
        outputs.to(tl.int64),
        first,
        input_count,
        BITS,
        CODE_BITS,
        GROUP,
        STEP_BITS,
        TILE_INPUTS,
        False,
    )
    for field in tl.static_range(16 // BITS):
        tile, at = _field(words, scales, offsets, levels, field, BITS)
        inside = (rows < row_count)[:, None] & (first + at < input_count)[None, :]
        places = rows.to(tl.int64)[:, None] * input_count + first + at[None, :]
        tl.store(out + places, tile.to(out.dtype.element_ty), inside)


@triton.jit
def finish(
    sums: tl.tensor,  # [SPLITS, row, HALVES * WIDTH]
    out: tl.tensor,
    limit: tl.tensor,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HALVES: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Add up the splits of a product, and apply its activation."""
    wait_for_inputs(EARLY_LAUNCH)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        source = sums + (split * tl.num_programs(0) + row) * HALVES * WIDTH + columns
        up += tl.load(source + (HALVES - 1) * WIDTH, columns < WIDTH, other=0.0).to(tl.float32)
        if HALVES == 2:
            gate += tl.load(source, columns < WIDTH, other=0.0).to(tl.float32)
    if ACTIVATION is not None:
        up = activate(gate, up, limit, ACTIVATION)
    tl.store(out + row * WIDTH + columns, up.to(out.dtype.element_ty), columns < WIDTH)
