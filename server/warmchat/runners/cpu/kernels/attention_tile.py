"""Attention's inner loop, as LLVM IR. It fills a tile of a few rows by PANEL outputs that stays in registers.

A row's result does not depend on how many rows share its tile. Bit-identical batching rests on that.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmchat.runners.cpu.kernels.jit import I16, I32, I64, operation, pointer_to
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import (
    FLOATS,
    constant,
    emit_fma,
    emit_load_halves,
    emit_prefetch,
    emit_splat,
    emit_store,
)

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


@operation()
def transpose_keys(
    builder: Any,
    pool: Any,
    offset: Any,
    pieces: Any,
    first_piece: Any,
    depth: Any,
    first_token: Any,
    panels: Any,
    out: Any,
    out_start: Any,
) -> None:
    """Copy the keys of PANEL tokens, which lie by token, to `out` as [element, token].

    The tokens are counted through pieces of `depth`, a power of two, which lie as for `half_tile`.
    """
    kind, shift = ir.VectorType(I16, PANEL), builder.cttz(depth, cgutils.true_bit)
    sources = []
    for index in range(PANEL):
        token = builder.add(first_token, I64(index))
        piece = builder.load(builder.gep(pieces, [builder.add(first_piece, builder.lshr(token, shift))]))
        place = builder.mul(builder.and_(token, builder.sub(depth, I64(1))), I64(PANEL))
        sources.append(builder.gep(pool, [builder.add(offset, builder.add(piece, place))]))
    half = PANEL // 2
    zips = [[side * half + lane // 2 + lane % 2 * PANEL for lane in range(PANEL)] for side in SIDES]
    masks = [ir.Constant(ir.VectorType(I32, PANEL), lanes) for lanes in zips]
    with cgutils.for_range(builder, panels) as panel:
        start = builder.mul(panel.index, I64(PAGE * PANEL))
        rows = [builder.load(pointer_to(builder, source, start, kind), align=2) for source in sources]
        for _ in range(half.bit_length()):  # this many perfect shuffles transpose a square
            rows = [builder.shuffle_vector(rows[i], rows[half + i], mask) for i in range(half) for mask in masks]
        target = builder.gep(out, [builder.add(out_start, builder.mul(panel.index, I64(PANEL * PANEL)))])
        for index, row in enumerate(rows):
            emit_store(builder, target, index * PANEL, row)
