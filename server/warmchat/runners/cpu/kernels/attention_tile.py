"""Attention's inner loop, as LLVM IR. It fills a tile of a few rows by PANEL outputs that stays in registers.

Its sums are integers, so a row's result depends neither on their order nor on the other rows of its tile.
"""

import itertools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmchat.runners.cpu.kernels.jit import I8, I16, I32, I64, call, operation, pointer_to
from warmchat.runners.cpu.kernels.target import ATTENTION_ROWS, BLOCK, CACHE_LINE, LANES, PANEL, X86
from warmchat.runners.cpu.kernels.vector import INTS, constant, emit_prefetch, emit_splat, emit_store

PAIRS = ir.VectorType(I16, 2 * LANES)  # two codes in each 32-bit lane
SIDES = (0, 1)  # the two vectors of a panel
STEP = 2 * PANEL  # codes of the matrix that meet one pair of a row's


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


def emit_load_codes(builder: Any, places: list[Any], offsets: list[int], is_int8: Any) -> list[Any]:
    """A vector of PAIRS from each of `places` and each of `offsets`, which count codes. int8 codes are widened."""
    loaded = [cgutils.alloca_once(builder, PAIRS) for _ in range(len(places) * len(offsets))]
    with builder.if_else(builder.trunc(is_int8, ir.IntType(1))) as branches:
        for branch, kind in zip(branches, (I8, I16), strict=True):
            with branch:
                for target, (place, offset) in zip(loaded, itertools.product(places, offsets), strict=True):
                    codes = builder.bitcast(place, kind.as_pointer())
                    vector = builder.load(pointer_to(builder, codes, offset, ir.VectorType(kind, PANEL)), align=1)
                    builder.store(builder.sext(vector, PAIRS), target)
    return [builder.load(each) for each in loaded]


def _add_products(builder: Any, total: Any, pairs: Any, pair: Any) -> Any:
    """Add to each lane of `total` the dot product of that lane's two codes with the two in the 32 bits of `pair`."""
    if X86:  # with VNNI, LLVM joins the two instructions into vpdpwssd
        name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
        repeated = builder.bitcast(emit_splat(builder, pair), PAIRS)
        return builder.add(total, call(builder, f"llvm.x86.{name}", INTS, pairs, repeated))
    factors = builder.bitcast(pair, ir.VectorType(I16, 2))
    for member in (0, 1):  # on Arm, each is a widening multiply-add
        left = builder.shuffle_vector(pairs, pairs, ir.Constant(INTS, list(range(member, 2 * LANES, 2))))
        right = builder.shuffle_vector(factors, factors, constant(member, INTS))
        total = builder.add(total, builder.mul(builder.sext(left, INTS), builder.sext(right, INTS)))
    return total


@operation()
def multiply_codes(
    builder: Any,
    rows: Any,
    inputs: Any,
    stride: Any,
    matrix: Any,
    is_int8: Any,
    pages: Any,
    upcoming: Any,
    upcoming_pages: Any,
    panels: Any,
    panel_stride: Any,
    page_shift: Any,
    pieces: Any,
    depth: Any,
    out: Any,
) -> None:
    """Multiply rows of int16 codes, `stride` apart, by a matrix that lies in pages, at the offsets in `pages`.

    A page has a piece of each of `2**page_shift` panels, `panel_stride` codes apart. A piece is [depth, column, 2],
    and a panel continues through `pieces` pages. So keys have a piece for each panel, and values one in each page.
    The same places of `upcoming` are prefetched. `out` gets int32, as [column / BLOCK, ATTENTION_ROWS, BLOCK].
    """

    def emit_panel(sources: list[Any], panel: Any) -> None:
        totals = [[cgutils.alloca_once_value(builder, constant(0, INTS)) for _ in SIDES] for _ in sources]
        first_page = builder.lshr(panel, page_shift)
        offset = builder.mul(builder.sub(panel, builder.shl(first_page, page_shift)), panel_stride)
        offset, step_size = builder.lshr(offset, is_int8), builder.lshr(I64(STEP), is_int8)
        with cgutils.for_range(builder, pieces) as piece:
            page = builder.add(first_page, piece.index)
            start, ahead = (
                builder.gep(codes, [builder.add(offset, builder.load(builder.gep(table, [page])))])
                for codes, table in ((matrix, pages), (upcoming, upcoming_pages))
            )
            with cgutils.for_range(builder, depth) as step:
                at = builder.mul(step.index, step_size)
                for line in range(0, STEP, CACHE_LINE // 2):
                    emit_prefetch(builder, builder.gep(ahead, [at]), line)
                sides = emit_load_codes(builder, [builder.gep(start, [at])], [0, PANEL], is_int8)
                column = builder.mul(builder.add(builder.mul(piece.index, depth), step.index), I64(2))
                for source, row in zip(sources, totals, strict=True):
                    pair = builder.load(pointer_to(builder, source, column, I32), align=2)
                    for side in SIDES:
                        builder.store(_add_products(builder, builder.load(row[side]), sides[side], pair), row[side])
        column = builder.mul(panel, I64(PANEL))
        band = builder.mul(builder.and_(column, I64(-BLOCK)), I64(ATTENTION_ROWS - 1))
        target = builder.gep(out, [builder.add(band, column)])
        for index, row in enumerate(totals):
            for side in SIDES:
                emit_store(builder, target, index * BLOCK + side * LANES, builder.load(row[side]))

    def emit(height: int) -> None:
        sources = [builder.gep(inputs, [builder.mul(stride, I64(row))]) for row in range(height)]
        with cgutils.for_range(builder, panels) as panel:
            emit_panel(sources, panel.index)

    _for_each_height(builder, rows, ATTENTION_ROWS, emit)
