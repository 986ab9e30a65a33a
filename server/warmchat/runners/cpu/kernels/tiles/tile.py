"""Generates the function that multiplies a few rows of activations by one panel of weights."""

import itertools
from typing import Any

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, I64
from warmchat.runners.cpu.kernels.target import CACHE_LINE
from warmchat.runners.cpu.kernels.tiles.dot import DotProducts
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import RUN_INPUTS, RUN_VECTORS, BlockLayout, bit_fields
from warmchat.runners.cpu.kernels.vector import emit_prefetch

SIDES = (0, 1)  # the two vectors of a panel

Cell = tuple[int, int]  # a row and a side


def emit_tile(module: Any, name: str, layout: BlockLayout) -> None:
    """`name(rows, records, panel, blocks, ahead, pace, out)`, which writes float32 [row, output] to `out`.

    It prefetches from `ahead` bytes beyond the panel's start, and moves on by `pace` bytes for each cache line that it
    reads. Each number of rows has its own code.
    """
    builder = Builder(module, name, I64, BYTES, BYTES, I64, I64, I64, BYTES)
    end = builder.append_basic_block()
    switch = builder.switch(builder.function.args[0], end)
    for height in range(1, layout.instructions.rows + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(I64(height), builder.block)
        kind = _FloatTile if layout.format.float_type else _IntegerTile
        kind(builder, layout, height).emit()
        builder.branch(end)
    builder.position_at_end(end)
    builder.ret_void()


class _Tile:
    def __init__(self, builder: Builder, layout: BlockLayout, height: int) -> None:
        self.builder, self.layout, self.format = builder, layout, layout.format
        _, self._records, self._panel, self.blocks, self._ahead, self._pace, self._out = builder.function.args
        self.lanes, self.cells = layout.instructions.lanes, list(itertools.product(range(height), SIDES))
        self.floats, self.ints = vector(F32, self.lanes), vector(I32, self.lanes)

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


class _FloatTile(_Tile):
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


class _IntegerTile(_Tile):
    """A group's products are summed as integers, a block's groups in float32, and the blocks in the output."""

    def emit(self) -> None:
        builder = self.builder
        self._dot = DotProducts(builder, self.layout)
        self._bytes = vector(I8, 4 * self.lanes)
        for cell in self.cells:
            builder.write(filled(self.floats, 0), self.out(cell))
        with builder.loop(self.blocks) as block:
            weights, records = self.weights_of(block), self.records_of(block)
            self.begin_block(block)
            self.prefetch(self.layout.codes_start)
            for cell, total in self._block_totals(weights, records).items():
                scale = self.broadcast(F32, builder.at(records, self.layout.record_scale_start), cell[0])
                earlier = builder.read(self.floats, self.out(cell))
                builder.write(builder.multiply_add(total, scale, earlier), self.out(cell))

    def _block_totals(self, weights: Value, records: Value) -> dict[Cell, Value]:
        builder, layout, format = self.builder, self.layout, self.format
        steps = self._steps(weights)
        offset_steps = builder.at(steps, format.has_scale_steps * format.groups * layout.panel)
        totals = {cell: builder.variable(filled(self.floats, -0.0)) for cell in self.cells}
        with builder.loop(format.groups) as group:
            input_sums = builder.at(builder.at(records, layout.record_sums_start), group, 4)
            sums = self._group_sums(weights, records, group, input_sums)
            scales = self._factors(weights, steps if format.has_scale_steps else None, group)
            for cell, total in totals.items():
                exact = builder.sitofp(sums[cell], self.floats)
                builder.store(builder.multiply_add(exact, scales[cell[1]], builder.load(total)), total)
            if format.has_offsets:
                halves = builder.at(weights, layout.offsets_start)
                offsets = self._factors(halves, offset_steps if format.has_offset_steps else None, group)
                for (row, side), total in totals.items():
                    negated_sum = self.broadcast(F32, input_sums, row)
                    builder.store(builder.multiply_add(negated_sum, offsets[side], builder.load(total)), total)
        return {cell: builder.load(total) for cell, total in totals.items()}

    def _group_sums(self, weights: Value, records: Value, group: Value, input_sums: Value) -> dict[Cell, Value]:
        """The sum of (level - zero) * activation over one group."""
        builder, format, dot = self.builder, self.format, self._dot
        run_bytes, runs = format.bits * self._bytes.count, format.group // RUN_INPUTS
        codes = builder.at(builder.at(weights, self.layout.codes_start), group, runs * run_bytes)
        activations = builder.at(records, group, format.group * self.layout.activation_bytes)
        corrects_zero = format.zero and not dot.is_signed
        sums = {
            cell: builder.variable(self.broadcast(I32, input_sums, cell[0]) if corrects_zero else filled(self.ints, 0))
            for cell in self.cells
        }
        with builder.loop(runs) as run:
            stored = builder.at(codes, run, run_bytes)
            self._add_run(sums, stored, builder.at(activations, run, RUN_INPUTS * self.layout.activation_bytes))
        return {cell: builder.load(total) for cell, total in sums.items()}

    def _add_run(self, sums: dict[Cell, Value], stored: Value, activations: Value) -> None:
        """Add the products of RUN_INPUTS inputs. A quad is the four inputs that share a 32-bit lane."""
        builder, dot = self.builder, self._dot
        firsts = range(0, RUN_INPUTS // 4, dot.terms)
        for part, first in enumerate(firsts):
            # A burst of prefetches would fill the queue of misses, and stall the loads that follow it.
            self.prefetch(self.format.bits * self._bytes.count, part, len(firsts))
            quads = range(first, first + dot.terms)
            codes = [[self._unpack(stored, self.format.bits, 2 * quad + side) for quad in quads] for side in SIDES]
            weights = [[part for each in codes[side] for part in dot.weights(each)] for side in SIDES]
            start = builder.at(activations, first, 4 * self.layout.activation_bytes)
            for (row, side), total in sums.items():
                products = [
                    (part, self.broadcast(I32, builder.at(start, index, 4), row))
                    for index, part in enumerate(weights[side])
                ]
                builder.store(dot.add(builder.load(total), products), total)

    def _unpack(self, stored: Value, bits: int, index: int) -> Value:
        """One of a run's vectors, with a value in each byte."""
        builder, value = self.builder, filled(self.ints, 0)
        for field in bit_fields(bits, index):
            plane = builder.read(self.ints, stored, field.vector * self._bytes.count)
            move = builder.lshr if field.shift > field.position else builder.shl
            moved = move(plane, filled(self.ints, abs(field.shift - field.position)))
            mask = ((1 << field.width) - 1 << field.position) * 0x01010101
            value = builder.or_(value, builder.and_(moved, filled(self.ints, mask)))
        return builder.bitcast(value, self._bytes)

    def _steps(self, weights: Value) -> Value:
        """Where a block's steps lie as bytes. Narrower ones are unpacked onto the stack."""
        builder, bits, size = self.builder, self.format.step_bits, self._bytes.count
        stored = builder.at(weights, self.layout.steps_start)
        if bits == 8:
            return stored
        with builder.goto_entry_block():
            unpacked = builder.bitcast(builder.alloca(self._bytes, self.layout.step_count // size), BYTES)
        for index in range(self.layout.step_count // size):
            run, place = divmod(index, RUN_VECTORS)
            builder.write(self._unpack(builder.at(stored, run, bits * size), bits, place), unpacked, index * size)
        return unpacked

    def _factors(self, halves: Value, steps: Value | None, group: Value) -> list[Value]:
        """A group's scales or offsets, for each side."""
        builder, factors = self.builder, [self.read_halves(halves, 2 * side * self.lanes) for side in SIDES]
        if steps is None:
            return factors
        own = builder.at(steps, group, self.layout.panel)
        read = (builder.read(vector(I8, self.lanes), own, side * self.lanes) for side in SIDES)
        return [builder.fmul(a, builder.sitofp(b, self.floats)) for a, b in zip(factors, read, strict=True)]
