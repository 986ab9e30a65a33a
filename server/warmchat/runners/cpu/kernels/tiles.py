"""The two inner loops, as LLVM IR. Each fills a tile of a few rows by PANEL outputs that stays in registers.

A row's result does not depend on how many rows share its tile. Bit-identical batching rests on that.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmchat.runners.cpu.kernels.jit import I8, I16, I32, I64, call, operation, pointer_to
from warmchat.runners.cpu.kernels.target import (
    ATTENTION_ROWS,
    AVX512,
    FEATURES,
    GROUP,
    GROUP_BYTES,
    LANES,
    MATMUL_ROWS,
    PANEL,
)
from warmchat.runners.cpu.kernels.vector import (
    FLOATS,
    INTS,
    constant,
    emit_fma,
    emit_load_halves,
    emit_prefetch,
    emit_splat,
    emit_store,
)

PAIRS = ir.VectorType(I16, 2 * LANES)
PAIR_BYTES = ir.VectorType(I8, 2 * LANES)
WEIGHTS_AHEAD = 8192  # bytes between the weights in use and those being fetched
SIDES = (0, 1)  # the two vectors of a panel


def _for_each_height(builder: Any, rows: Any, most: int, emit: Callable[[int], None]) -> None:
    """Emit one unrolled body for each number of rows, and a jump to the right one."""
    end = builder.append_basic_block("end")
    switch = builder.switch(rows, end)
    for height in range(1, most + 1):
        body = builder.append_basic_block(f"rows{height}")
        switch.add_case(I64(height), body)
        builder.position_at_end(body)
        emit(height)
        builder.branch(end)
    builder.position_at_end(end)


def _accumulators(builder: Any, height: int, kind: Any) -> list[list[Any]]:
    return [[cgutils.alloca_once_value(builder, constant(0, kind)) for _ in SIDES] for _ in range(height)]


def _row_pointers(builder: Any, base: Any, offset: Any, stride: Any, height: int) -> list[Any]:
    return [builder.gep(base, [builder.add(offset, builder.mul(stride, I64(row)))]) for row in range(height)]


def _write_tile(builder: Any, totals: list[list[Any]], out: Any, offset: Any, stride: Any) -> None:
    for target, row in zip(_row_pointers(builder, out, offset, stride, len(totals)), totals, strict=True):
        for side in SIDES:
            emit_store(builder, target, side * LANES, builder.load(row[side]))


def _add_pair_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """`total[i] + a[2i] * b[2i] + a[2i+1] * b[2i+1]`, from int16 to int32."""
    if AVX512:
        return builder.add(total, call(builder, "llvm.x86.avx512.pmaddw.d.512", INTS, a, b))
    if "avx2" in FEATURES:
        return builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", INTS, a, b))
    wide = ir.VectorType(I32, 2 * LANES)
    products = builder.mul(builder.sext(a, wide), builder.sext(b, wide))
    for parity in (0, 1):
        lanes = ir.Constant(INTS, list(range(parity, 2 * LANES, 2)))
        total = builder.add(total, builder.shuffle_vector(products, products, lanes))
    return total


def _group_sums(builder: Any, inputs: list[Any], first_input: Any, weights: Any) -> list[list[Any]]:
    """Exact integer sums over one group of a panel."""
    sums = _accumulators(builder, len(inputs), INTS)
    with cgutils.for_range(builder, I64(GROUP // 2)) as pair:
        line = builder.gep(weights, [builder.mul(pair.index, I64(2 * PANEL))])
        emit_prefetch(builder, line, WEIGHTS_AHEAD)
        sides = [
            builder.sext(builder.load(pointer_to(builder, line, side * PANEL, PAIR_BYTES), align=1), PAIRS)
            for side in SIDES
        ]
        column = builder.add(first_input, builder.mul(pair.index, I64(2)))
        for source, row in zip(inputs, sums, strict=True):
            both = builder.load(pointer_to(builder, source, column, I32), align=2)
            repeated = builder.bitcast(emit_splat(builder, both), PAIRS)
            for side in SIDES:
                builder.store(_add_pair_products(builder, builder.load(row[side]), sides[side], repeated), row[side])
    return sums


@operation()
def int8_tile(builder: Any, rows: Any, inputs: Any, start: Any, width: Any, weights: Any, panel: Any, out: Any) -> None:
    """Multiply `rows` int16 rows of `width`, from `inputs[start]`, by the packed panel at `weights[panel]`."""

    def emit(height: int) -> None:
        totals = _accumulators(builder, height, FLOATS)
        sources = _row_pointers(builder, inputs, start, width, height)
        with cgutils.for_range(builder, builder.udiv(width, I64(GROUP))) as group:
            packed = builder.gep(weights, [builder.add(panel, builder.mul(group.index, I64(GROUP_BYTES)))])
            sums = _group_sums(builder, sources, builder.mul(group.index, I64(GROUP)), packed)
            emit_prefetch(builder, packed, GROUP * PANEL + WEIGHTS_AHEAD)
            for side in SIDES:
                scale = emit_load_halves(builder, packed, GROUP * PANEL + side * 2 * LANES)
                for total, exact in zip(totals, sums, strict=True):
                    value = builder.sitofp(builder.load(exact[side]), FLOATS)
                    builder.store(emit_fma(builder, value, scale, builder.load(total[side])), total[side])
        _write_tile(builder, totals, out, I64(0), I64(PANEL))

    _for_each_height(builder, rows, MATMUL_ROWS, emit)


@operation()
def half_tile(
    builder: Any,
    rows: Any,
    inputs: Any,
    start: Any,
    stride: Any,
    pool: Any,
    offset: Any,
    pages: Any,
    first_page: Any,
    page_count: Any,
    depth: Any,
    ahead: Any,
    out: Any,
    out_start: Any,
    out_stride: Any,
) -> None:
    """Multiply float32 rows by a float16 matrix of PANEL columns that lies in pieces of `depth` rows.

    Piece `i` starts at `pool[offset + pages[first_page + i]]`. What lies `ahead` of each element is prefetched.
    """

    def emit(height: int) -> None:
        totals = _accumulators(builder, height, FLOATS)
        sources = _row_pointers(builder, inputs, start, stride, height)
        with cgutils.for_range(builder, page_count) as piece:
            page = builder.load(builder.gep(pages, [builder.add(first_page, piece.index)]))
            matrix = builder.gep(pool, [builder.add(offset, page)])
            with cgutils.for_range(builder, depth) as step:
                line = builder.gep(matrix, [builder.mul(step.index, I64(PANEL))])
                emit_prefetch(builder, line, ahead)
                sides = [emit_load_halves(builder, line, side * LANES) for side in SIDES]
                column = builder.add(builder.mul(piece.index, depth), step.index)
                for source, row in zip(sources, totals, strict=True):
                    factor = emit_splat(builder, builder.load(builder.gep(source, [column])))
                    for side in SIDES:
                        builder.store(emit_fma(builder, factor, sides[side], builder.load(row[side])), row[side])
        _write_tile(builder, totals, out, out_start, out_stride)

    _for_each_height(builder, rows, ATTENTION_ROWS, emit)
