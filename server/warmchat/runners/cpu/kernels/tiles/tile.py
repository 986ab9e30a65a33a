"""Generates the function that multiplies a few rows of activations by one panel of weights."""

import itertools
from abc import ABC, abstractmethod
from typing import Any

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I16, I32, I64
from warmchat.runners.cpu.kernels.target import CACHE_LINE
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.vector import emit_prefetch

EXPAND = "expand"  # the function that writes `BlockLayout.expanded_bytes` for each of some blocks
SIDES = (0, 1)  # the two vectors of a panel

Cell = tuple[int, int]  # a row and a side


def emit_tile(module: Any, name: str, layout: BlockLayout, kind: type["Tile"]) -> None:
    """`name(rows, records, panel, blocks, ahead, pace, out, expanded)`, which writes float32 [row, output] to `out`.

    It prefetches from `ahead` bytes beyond the panel's start, and moves on by `pace` bytes for each cache line that it
    reads. Each number of rows has its own code. `expanded` is null, or has what EXPAND wrote for the whole panel,
    which only the tallest tile uses.
    """
    builder = Builder(module, name, I64, BYTES, BYTES, I64, I64, I64, BYTES, BYTES)
    end = builder.append_basic_block()
    switch = builder.switch(builder.function.args[0], end)
    for height in range(1, layout.instructions.rows + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(I64(height), builder.block)
        if layout.expanded_bytes and height == layout.instructions.rows:
            with builder.if_then(builder.icmp_unsigned("!=", builder.function.args[-1], BYTES(None))):
                kind(builder, layout, height, is_expanded=True).emit()
                builder.branch(end)
        kind(builder, layout, height, is_expanded=False).emit()
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret_void()


class Tile(ABC):
    """The code for one number of rows."""

    def __init__(self, builder: Builder, layout: BlockLayout, height: int, *, is_expanded: bool) -> None:
        self.builder, self.layout, self.format, self.is_expanded = builder, layout, layout.format, is_expanded
        self._records, self._panel, self.blocks, self._ahead, self._pace = builder.function.args[1:6]
        self._out, self.expanded = builder.function.args[6:]
        self.lanes, self.cells = layout.instructions.lanes, list(itertools.product(range(height), SIDES))
        self.floats, self.ints = vector(F32, self.lanes), vector(I32, self.lanes)

    @abstractmethod
    def emit(self) -> None: ...

    def weights_of(self, block: Value) -> Value:
        return self.builder.at(self._panel, block, self.layout.block_bytes)

    def records_of(self, block: Value) -> Value:
        return self.builder.at(self._records, block, self.layout.instructions.rows * self.layout.record_bytes)

    def out(self, cell: Cell) -> Value:
        return self.builder.at(self._out, 2 * cell[0] + cell[1], 4 * self.lanes)

    def broadcast(self, kind: Any, address: Value, row: int) -> Value:
        """The 32 bits in a row's record that lie at `address` in the first row's, in every lane."""
        return self.builder.splat(self.builder.read(kind, address, row * self.layout.record_bytes), self.lanes)

    def read_halves(self, base: Value, offset: int) -> Value:
        return self.builder.fpext(self.builder.read(vector(ir.HalfType(), self.lanes), base, offset), self.floats)

    def begin_block(self, block: Value) -> None:
        """Move the prefetches to where they should be at this block's start."""
        builder = self.builder
        paced = builder.udiv(builder.mul(block, builder.mul(self._pace, I64(self.layout.block_bytes))), I64(CACHE_LINE))
        self._next_fetch = builder.variable(builder.at(builder.at(self._panel, self._ahead), paced))

    def prefetch(self, size: int, part: int = 0, parts: int = 1) -> None:
        """Keep pace with one of `parts` equal shares of the cache lines in `size` bytes."""
        builder, lines = self.builder, -(-size // CACHE_LINE)
        for _ in range(lines * part // parts, lines * (part + 1) // parts):
            emit_prefetch(builder, address := builder.load(self._next_fetch), 0)
            builder.store(builder.at(address, self._pace), self._next_fetch)


class FloatTile(Tile):
    def emit(self) -> None:
        builder, line_bytes = self.builder, self.layout.panel * self.format.bits // 8
        totals = {cell: builder.variable(filled(self.floats, 0)) for cell in self.cells}
        with builder.loop(self.blocks) as block:
            self.begin_block(block)
            with builder.loop(self.format.block) as column:
                line = builder.at(self.weights_of(block), column, line_bytes)
                activations = builder.at(self.records_of(block), column, 4)
                self.prefetch(line_bytes)
                weights = [self._read_weights(line, side * line_bytes // 2) for side in SIDES]
                for (row, side), total in totals.items():
                    factor = self.broadcast(F32, activations, row)
                    builder.store(builder.multiply_add(factor, weights[side], builder.load(total)), total)
        for cell, total in totals.items():
            builder.write(builder.load(total), self.out(cell))

    def _read_weights(self, line: Value, offset: int) -> Value:
        builder = self.builder
        if self.format.float_type == "bfloat16":
            bits = builder.zext(builder.read(vector(I16, self.lanes), line, offset), self.ints)
            return builder.bitcast(builder.shl(bits, filled(self.ints, 16)), self.floats)
        if self.format.float_type == "float16":
            return self.read_halves(line, offset)
        return builder.read(self.floats, line, offset)
