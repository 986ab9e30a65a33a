"""Generates the function that turns one row of activations into a tile's input records."""

from typing import Any

from llvmlite import ir

from warmchat.models.quantise.weight_format import ROTATION
from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, I64, call
from warmchat.runners.cpu.kernels.tiles import pairs
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import LARGEST_ACTIVATION, BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import input_order

SMALLEST_PEAK = 1e-20  # so that a block of zeros has a scale


def emit_prepare(module: Any, name: str, layout: BlockLayout) -> None:
    """`name(floats, blocks, records)`, where `records` is the row's record for its first block."""
    builder = Builder(module, name, BYTES, I64, BYTES)
    floats, blocks, records = builder.function.args
    width = layout.format.block
    with builder.loop(blocks) as block:
        values = builder.read(vector(F32, width), builder.at(floats, block, 4 * width))
        record = builder.at(records, block, layout.instructions.rows * layout.record_bytes)
        if layout.format.float_type:
            builder.write(values, record)
        else:
            _quantise(builder, values, record, layout)
    builder.ret_void()


def _quantise(builder: Builder, values: Value, record: Value, layout: BlockLayout) -> None:
    format, width = layout.format, layout.format.block
    if format.rotated:
        values = _rotate(builder, values)
    # Positive floats are ordered as their bits are. A NaN is the largest, so it reaches the result through the scale.
    magnitudes = builder.and_(builder.bitcast(values, vector(I32, width)), filled(vector(I32, width), 2**31 - 1))
    peak = builder.bitcast(call(builder, f"llvm.vector.reduce.smax.v{width}i32", I32, magnitudes), F32)
    scale = builder.fmul(builder.fadd(peak, F32(SMALLEST_PEAK)), F32(1 / LARGEST_ACTIVATION))
    scaled = builder.fmul(values, builder.splat(builder.fdiv(F32(1), scale), width))
    integers = builder.fptosi(call(builder, f"llvm.rint.v{width}f32", values.type, scaled), vector(I32, width))
    order = input_order(format)
    if layout.is_wide:
        order = [order[first + place] for first in range(0, width, 4) for place in (0, 2, 1, 3)]
    builder.write(builder.pick(builder.trunc(integers, vector(I16 if layout.is_wide else I8, width)), order), record)
    builder.write(builder.fmul(scale, F32(format.unit)), record, layout.record_scale_start)
    sums = builder.at(record, layout.record_sums_start)
    if layout.centres_shorts:
        _write_short_sums(builder, builder.pick(integers, order), sums, layout)
    else:
        (_write_block_sums if layout.sums_whole_blocks else _write_group_sums)(builder, integers, sums, layout)


def _sum(builder: Builder, integers: Value, first: int, count: int) -> Value:
    members = builder.pick(integers, range(first, first + count))
    return call(builder, f"llvm.vector.reduce.add.v{count}i32", I32, members)


def _write_group_sums(builder: Builder, integers: Value, sums: Value, layout: BlockLayout) -> None:
    format = layout.format
    for group in range(format.groups):
        total = _sum(builder, integers, group * format.group, format.group)
        # The tile multiplies the first by a group's offset, and starts a group's sum from the second.
        term = builder.sitofp(builder.neg(total), F32) if format.has_offsets else builder.mul(total, I32(-format.zero))
        builder.write(term, sums, 4 * group)
        if layout.multiplies_pairs:
            members = builder.pick(integers, input_order(format)[group * format.group :][: format.group])
            builder.write(builder.sub(term, pairs.activation_term(builder, members)), sums, 4 * (format.groups + group))


def _write_short_sums(builder: Builder, integers: Value, sums: Value, layout: BlockLayout) -> None:
    """`integers` are in the order in which they are multiplied."""
    size = layout.format.group
    for first in range(0, layout.format.block, size):
        members = builder.pick(integers, range(first, first + size))
        while (count := members.type.count) > 4:
            members = builder.add(
                builder.pick(members, range(count // 2)), builder.pick(members, range(count // 2, count))
            )
        both = builder.add(builder.pick(members, (0, 2)), builder.pick(members, (1, 3)))
        terms = builder.mul(both, filled(both.type, -layout.format.zero))
        builder.write(builder.trunc(terms, vector(I16, 2)), sums, 4 * first // size)


def _write_block_sums(builder: Builder, integers: Value, sums: Value, layout: BlockLayout) -> None:
    """The tile starts from the block's sum, and multiplies a group's by its offset step, or else by its scale step."""
    format = layout.format
    excess = layout.excess if layout.steps_weights else 0
    builder.write(builder.mul(_sum(builder, integers, 0, format.block), I32(-excess)), sums)
    for group in range(format.groups if format.has_offsets or not layout.steps_weights else 0):
        total = builder.mul(_sum(builder, integers, group * format.group, format.group), I32(-(format.zero or 1)))
        builder.write(builder.trunc(total, I16), sums, 4 + 2 * group)


def _rotate(builder: Builder, values: Value) -> Value:
    """The fast Walsh-Hadamard transform of each ROTATION values, as `models.quantised.rotate` does to weights."""
    lanes, distance = range(values.type.count), 1
    while distance < ROTATION:
        signs = ir.Constant(values.type, [-1.0 if lane & distance else 1.0 for lane in lanes])
        values = builder.multiply_add(values, signs, builder.pick(values, [lane ^ distance for lane in lanes]))
        distance *= 2
    return builder.fmul(values, filled(values.type, ROTATION**-0.5))
