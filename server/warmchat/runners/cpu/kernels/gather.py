"""Copies a block of keys and values that lie by token into the order that attention multiplies; see `LayerKv`."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmchat.runners.cpu.kernels.attention_tile import emit_load_codes
from warmchat.runners.cpu.kernels.jit import I32, I64, kernel, operation
from warmchat.runners.cpu.kernels.kv_codes import KEYS, padded
from warmchat.runners.cpu.kernels.layout import Halves, Ints, KvBlock
from warmchat.runners.cpu.kernels.operations import Operation
from warmchat.runners.cpu.kernels.target import LANES, PAGE, PANEL
from warmchat.runners.cpu.kernels.vector import INTS, emit_store


def _token_rows(
    builder: Any, codes: Any, is_int8: Any, pieces: Any, depth: Any, first_token: Any, count: int
) -> list[Any]:
    """Where each of `count` tokens has its first panel of elements."""
    shift, rows = builder.cttz(depth, cgutils.true_bit), []
    for index in range(count):
        token = builder.add(first_token, I64(index))
        piece = builder.load(builder.gep(pieces, [builder.lshr(token, shift)]))
        place = builder.add(builder.and_(piece, I64(PAGE - 1)), builder.and_(token, builder.sub(depth, I64(1))))
        page = builder.gep(codes, [builder.and_(piece, I64(-PAGE))])
        rows.append(builder.gep(page, [builder.mul(place, builder.lshr(I64(PANEL), is_int8))]))
    return rows


def _load_panels(builder: Any, rows: list[Any], is_int8: Any, panel: Any) -> list[Any]:
    offset = builder.lshr(builder.mul(panel, I64(PAGE * PANEL)), is_int8)
    return emit_load_codes(builder, [builder.gep(row, [offset]) for row in rows], [0], is_int8)


def _zip(builder: Any, left: Any, right: Any) -> list[Any]:
    """The lanes of two vectors in turns, as two vectors."""
    count = left.type.count
    lanes = [lane // 2 + lane % 2 * count for lane in range(2 * count)]
    masks = (ir.Constant(ir.VectorType(I32, count), part) for part in (lanes[:count], lanes[count:]))
    return [builder.shuffle_vector(left, right, mask) for mask in masks]


@operation()
def _transpose_keys(
    builder: Any, codes: Any, is_int8: Any, pieces: Any, depth: Any, token: Any, panels: Any, out: Any
) -> None:
    """Write the keys of LANES tokens to their half of a panel that lies as [pair of elements, token, 2]."""
    sources, half = _token_rows(builder, codes, is_int8, pieces, depth, token, LANES), LANES // 2
    with cgutils.for_range(builder, panels) as panel:
        rows = [builder.bitcast(row, INTS) for row in _load_panels(builder, sources, is_int8, panel.index)]
        for _ in range(half.bit_length()):  # this many perfect shuffles transpose a square
            rows = [row for i in range(half) for row in _zip(builder, rows[i], rows[half + i])]
        target = builder.gep(out, [builder.mul(panel.index, I64(PANEL * PANEL))])
        for index, row in enumerate(rows):
            emit_store(builder, target, index * 2 * PANEL, row)


@operation()
def _pair_values(
    builder: Any, codes: Any, is_int8: Any, pieces: Any, depth: Any, token: Any, panels: Any, out: Any
) -> None:
    """Write the values of two tokens to their row of each panel, as [element, 2]."""
    sources = _token_rows(builder, codes, is_int8, pieces, depth, token, 2)
    with cgutils.for_range(builder, panels) as panel:
        target = builder.gep(out, [builder.mul(panel.index, I64(PAGE * PANEL))])
        for side, row in enumerate(_zip(builder, *_load_panels(builder, sources, is_int8, panel.index))):
            emit_store(builder, target, side * PANEL, row)


@kernel
def gather_block(op: Operation, head: Halves, pieces: Ints, depth: int, pages: int, out: KvBlock) -> None:
    """Gather so many pages' worth of tokens as int16. They lie in pieces of `depth`, a power of two.

    A piece is given as its page's offset from `head`, a multiple of PAGE, plus its first token's place in that page.
    """
    size, value_panels = padded(op["key_size"]), padded(op["value_size"]) // PANEL
    keys, values, is_int8 = head[KEYS:], head[KEYS + op["values_start"] :], op["is_int8"]
    for first in range(0, pages * PAGE, LANES):
        page, place = out.pages[first // PAGE], first % PAGE
        start = page + place // PANEL * size * PANEL + place % PANEL * 2
        _transpose_keys(keys, is_int8, pieces, depth, first, size // PANEL, out.keys[start:])
        for i in range(0, LANES, 2):
            target = out.values[page + (place + i) * PANEL :]
            _pair_values(values, is_int8, pieces, depth, first + i, value_panels, target)
