"""Attention's inner loop, as LLVM IR. It fills a tile of a few rows by PANEL outputs that stays in registers.

A row's result does not depend on how many rows share its tile. Bit-identical batching rests on that.
"""

from collections.abc import Callable
from typing import Any

from numba.core import cgutils

from warmchat.runners.cpu.kernels.jit import I64, operation
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, LANES, PANEL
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
