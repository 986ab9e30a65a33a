"""Generates the function that multiplies a few rows of activations by one panel of weights."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I16, I32, I64
from warmchat.runners.cpu.kernels.target import CACHE_LINE
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, integer, vector
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.vector import emit_prefetch

SIDES = (0, 1)  # the two vectors of a panel

Cell = tuple[int, int]  # a row and a side


def emit_tile(module: Any, name: str, layout: BlockLayout, kind: type["Tile"]) -> None:
    """`name(rows, records, panel, blocks, out, ahead, pace, panels, stride)`. Each number of rows has its own code.

    It multiplies by up to `InstructionSet.streams` panels that lie `stride` bytes apart, a block of each in turn, and
    writes float32 [panel, row of a whole tile, output] to `out`. It prefetches from `ahead` bytes beyond each panel's
    start, and moves on by `pace` bytes for each cache line that it reads.
    """
    builder = Builder(module, name, I64, BYTES, BYTES, I64, BYTES, I64, I64, I64, I64)
    end = builder.append_basic_block()
    switch = builder.switch(builder.function.args[0], end)
    for height in range(1, layout.instructions.rows + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(I64(height), builder.block)
        kind(builder, layout, height).emit()
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret_void()


class Tile(ABC):
    """The code for one number of rows."""

    def __init__(self, builder: Builder, layout: BlockLayout, height: int) -> None:
        self.builder, self.layout, self.format = builder, layout, layout.format
        self._records, self._panel, self.blocks, self._out = builder.function.args[1:5]
        self.lanes, self.cells = layout.instructions.lanes, list(itertools.product(range(height), SIDES))
        self.floats, self.ints = vector(F32, self.lanes), vector(I32, self.lanes)

    @abstractmethod
    def emit(self) -> None: ...

    def weights_of(self, block: Value) -> Value:
        return self.builder.at(self._panel, block, self.layout.block_bytes)

    def records_of(self, block: Value) -> Value:
        return self.builder.at(self._records, block, self.layout.instructions.rows * self.layout.record_bytes)

    def place(self, out: Value, cell: Cell) -> Value:
        return self.builder.at(out, 2 * cell[0] + cell[1], self.layout.vector_bytes)

    def broadcast(self, kind: Any, address: Value, row: int) -> Value:
        """The 32 bits in a row's record that lie at `address` in the first row's, in every lane."""
        return self.builder.splat(self.builder.read(kind, address, row * self.layout.record_bytes), self.lanes)

    def read_halves(self, base: Value, offset: int) -> Value:
        return self.builder.fpext(self.builder.read(vector(ir.HalfType(), self.lanes), base, offset), self.floats)

    @contextmanager
    def each_block(self) -> Iterator[tuple[Value, Value, Value, "Prefetches"]]:
        """Clears the results. Then gives each block's weights and records, its panel's results, and the prefetches."""
        builder, layout = self.builder, self.layout
        panels = 1 if layout.instructions.streams == 1 else builder.function.args[-2]
        stride, out_bytes = builder.function.args[-1], 4 * layout.instructions.rows * layout.panel
        with builder.loop(panels) as panel:
            for cell in self.cells:
                builder.write(filled(self.floats, 0), self.place(builder.at(self._out, panel, out_bytes), cell))
        with builder.loop(self.blocks) as block:
            prefetches = self._prefetches(block)
            with builder.loop(panels) as panel:
                weights = builder.at(self.weights_of(block), builder.mul(integer(panel), stride))
                yield weights, self.records_of(block), builder.at(self._out, panel, out_bytes), prefetches

    def _prefetches(self, block: Value) -> "Prefetches":
        """From where they should be at this block's start. They take a line from each panel in turn."""
        builder, streams = self.builder, self.layout.instructions.streams
        ahead, pace, panels, stride = builder.function.args[5:]
        paced = builder.quotient(builder.mul(block, builder.mul(pace, I64(self.layout.block_bytes))), CACHE_LINE)
        first = builder.at(builder.at(self._panel, ahead), paced)
        if streams == 1:
            return Prefetches(builder, [first], pace)
        is_alone = builder.icmp_unsigned("==", panels, I64(1))
        gap = builder.select(is_alone, pace, stride)
        firsts = [builder.at(first, gap, stream) for stream in range(streams)]
        return Prefetches(builder, firsts, builder.select(is_alone, builder.mul(pace, I64(streams)), pace))


class Prefetches:
    """Series of them that take turns. Those of one series are `pace` bytes apart."""

    def __init__(self, builder: Builder, firsts: list[Value], pace: Value) -> None:
        self._builder, self._queue, self._pace = builder, [builder.variable(first) for first in firsts], pace

    def emit(self, size: float, part: int = 0, parts: int = 1) -> None:
        """One for each cache line in one of `parts` equal shares of `size` bytes."""
        builder, lines = self._builder, math.ceil(size / CACHE_LINE)
        for _ in range(lines * part // parts, lines * (part + 1) // parts):
            address, *waiting = map(builder.load, self._queue)
            emit_prefetch(builder, address, 0)
            for variable, value in zip(self._queue, (*waiting, builder.at(address, self._pace)), strict=True):
                builder.store(value, variable)


class FloatTile(Tile):
    def emit(self) -> None:
        builder, line_bytes = self.builder, self.layout.panel * self.format.bits // 8
        columns = max(1, CACHE_LINE // line_bytes)  # for each prefetch
        with self.each_block() as (block, records, out, prefetches):
            totals = {cell: builder.variable(builder.read(self.floats, self.place(out, cell))) for cell in self.cells}
            with builder.loop(self.format.block // columns) as turn:
                prefetches.emit(columns * line_bytes)
                for column in (builder.index(turn, columns, each) for each in range(columns)):
                    line, activations = builder.at(block, column, line_bytes), builder.at(records, column, 4)
                    weights = [self._read_weights(line, side * line_bytes // 2) for side in SIDES]
                    for (row, side), total in totals.items():
                        factor = self.broadcast(F32, activations, row)
                        builder.store(builder.multiply_add(factor, weights[side], builder.load(total)), total)
            for cell, total in totals.items():
                builder.write(builder.load(total), self.place(out, cell))

    def _read_weights(self, line: Value, offset: int) -> Value:
        builder = self.builder
        if self.format.float_type == "bfloat16":
            bits = builder.zext(builder.read(vector(I16, self.lanes), line, offset), self.ints)
            return builder.bitcast(builder.shl(bits, filled(self.ints, 16)), self.floats)
        if self.format.float_type == "float16":
            return self.read_halves(line, offset)
        return builder.read(self.floats, line, offset)
