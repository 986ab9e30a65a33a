"""The tiles of quantised weights. They differ in how much they sum as integers, before they go on in float32."""

from abc import abstractmethod
from functools import reduce

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, I64
from warmchat.runners.cpu.kernels.tiles.dot import DotProducts
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.grid import LOOK_UP
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import RUN_INPUTS, RUN_QUADS, bit_fields, code_fields, run_vectors
from warmchat.runners.cpu.kernels.tiles.tile import SIDES, Cell, Tile

Sums = dict[Cell, Value]


class _IntegerTile(Tile):
    """Each block's total is multiplied by the scale of its activations, and added to the output."""

    def __init__(self, builder: Builder, layout: BlockLayout, height: int) -> None:
        super().__init__(builder, layout, height)
        self.dot, self.bytes = DotProducts(builder, layout), vector(I8, layout.vector_bytes)

    def emit(self) -> None:
        builder = self.builder
        for cell in self.cells:
            builder.write(filled(self.floats, 0), self.out(cell))
        with builder.loop(self.blocks) as block:
            weights, records = self.weights_of(block), self.records_of(block)
            self.begin_block(block)
            self.prefetch(self.layout.codes_start)
            for cell, total in self.block_totals(weights, self._runs_of(block), records).items():
                scale = self.broadcast(F32, builder.at(records, self.layout.record_scale_start), cell[0])
                earlier = builder.read(self.floats, self.out(cell))
                builder.write(builder.multiply_add(total, scale, earlier), self.out(cell))

    @abstractmethod
    def block_totals(self, weights: Value, runs: Value, records: Value) -> Sums: ...

    def _runs_of(self, block: Value) -> Value:
        """Where a block's runs of codes lie. Those from a grid are made on the stack, unless the caller has them."""
        builder, weights, size = self.builder, self.weights_of(block), self.layout.looked_up_bytes
        if not self.format.grid:
            return builder.at(weights, self.layout.codes_start)
        own = builder.stack(self.bytes, size // self.layout.vector_bytes)
        is_missing = builder.icmp_unsigned("==", self.looked_up, BYTES(None))
        with builder.if_then(is_missing):
            builder.call(builder.module.get_global(LOOK_UP), [weights, I64(1), own])
        return builder.select(is_missing, own, builder.at(self.looked_up, block, size))

    def steps_of(self, weights: Value) -> tuple[Value, Value]:
        """Where a block's scale steps and offset steps lie as bytes. Narrower ones are unpacked onto the stack."""
        builder, format, size = self.builder, self.format, self.layout.vector_bytes
        steps = stored = builder.at(weights, self.layout.steps_start)
        if format.step_bits < 8:
            steps = builder.stack(self.bytes, count := self.layout.step_count // size)
            for index in range(count):
                places = builder.unpack(self.bytes, stored, bit_fields(format.step_bits, index, count))
                above_lowest = builder.mul(places, filled(self.bytes, format.step_stride))
                builder.write(builder.add(above_lowest, filled(self.bytes, format.lowest_step)), steps, index * size)
        return steps, builder.at(steps, format.has_scale_steps * format.groups * self.layout.panel)

    def read_steps(self, steps: Value, group: Value, side: int) -> Value:
        own = self.builder.at(steps, group, self.layout.panel)
        return self.builder.sext(self.builder.read(vector(I8, self.lanes), own, side * self.lanes), self.ints)

    def add_group(self, chains: list[Sums], runs: Value, records: Value, group: Value, steps: list[Value]) -> None:
        """Add a group's products to `chains`, which take turns. `steps` is empty, or has one for each side."""
        builder, layout = self.builder, self.layout
        run_bytes, count = run_vectors(self.format) * layout.vector_bytes, self.format.group // RUN_INPUTS
        codes = builder.at(runs, group, count * run_bytes)
        activations = builder.at(records, group, self.format.group * layout.activation_bytes)
        with builder.loop(count) as run:
            stored = builder.at(codes, run, run_bytes)
            self._add_run(chains, stored, builder.at(activations, run, RUN_INPUTS * layout.activation_bytes), steps)

    def _add_run(self, chains: list[Sums], stored: Value, activations: Value, steps: list[Value]) -> None:
        """Add the products of RUN_INPUTS inputs. A quad is the four inputs that share a 32-bit lane."""
        builder, layout, dot = self.builder, self.layout, self.dot
        firsts = range(0, RUN_QUADS, dot.terms)
        for part, first in enumerate(firsts):
            # A burst of prefetches would fill the queue of misses, and stall the loads that follow it.
            self.prefetch(int(self.format.code_bits_per_weight * layout.vector_bytes), part, len(firsts))
            quads = range(first, first + dot.terms)
            weights = [[each for quad in quads for each in self._weights(stored, quad, side, steps)] for side in SIDES]
            start = builder.at(activations, first, 4 * layout.activation_bytes)
            for (row, side), total in chains[part % len(chains)].items():
                products = [
                    (part, self.broadcast(I32, builder.at(start, index, 4), row))
                    for index, part in enumerate(weights[side])
                ]
                builder.store(dot.add(builder.load(total), products, steps[side] if steps else None), total)

    def _weights(self, stored: Value, quad: int, side: int, steps: list[Value]) -> list[Value]:
        builder = self.builder
        codes = builder.unpack(self.bytes, stored, code_fields(self.format, 2 * quad + side))
        if self.layout.steps_weights:
            # Two bytes are multiplied as one 16-bit number. Both results fit in a byte, so any carries cancel out.
            shorts = steps[side].type
            shift = builder.mul(steps[side], filled(shorts, -0x101 * self.format.zero))
            stepped = builder.mul(builder.bitcast(codes, shorts), steps[side])
            stepped = builder.add(stepped, builder.add(shift, filled(shorts, 0x101 * self.layout.zero)))
            codes = builder.bitcast(stepped, self.bytes)
        return self.dot.weights(codes)


class GroupSumTile(_IntegerTile):
    """A group's products are summed as integers, and a block's groups in float32."""

    def block_totals(self, weights: Value, runs: Value, records: Value) -> Sums:
        builder, layout, format = self.builder, self.layout, self.format
        scale_steps, offset_steps = self.steps_of(weights)
        totals = {cell: builder.variable(filled(self.floats, -0.0)) for cell in self.cells}
        with builder.loop(format.groups) as group:
            input_sums = builder.at(builder.at(records, layout.record_sums_start), group, 4)
            sums = {
                cell: builder.variable(
                    self.broadcast(I32, input_sums, cell[0]) if layout.excess else filled(self.ints, 0)
                )
                for cell in self.cells
            }
            self.add_group([sums], runs, records, group, [])
            scales = self._factors(weights, scale_steps if format.has_scale_steps else None, group)
            for cell, total in totals.items():
                exact = builder.sitofp(builder.load(sums[cell]), self.floats)
                builder.store(builder.multiply_add(exact, scales[cell[1]], builder.load(total)), total)
            if format.has_offsets:
                halves = builder.at(weights, layout.offsets_start)
                offsets = self._factors(halves, offset_steps if format.has_offset_steps else None, group)
                for (row, side), total in totals.items():
                    negated_sum = self.broadcast(F32, input_sums, row)
                    builder.store(builder.multiply_add(negated_sum, offsets[side], builder.load(total)), total)
        return {cell: builder.load(total) for cell, total in totals.items()}

    def _factors(self, halves: Value, steps: Value | None, group: Value) -> list[Value]:
        """A group's scales or offsets, for each side."""
        builder, factors = self.builder, [self.read_halves(halves, 2 * side * self.lanes) for side in SIDES]
        if steps is None:
            return factors
        own = [self._as_floats(self.read_steps(steps, group, side)) for side in SIDES]
        return [builder.fmul(factor, step) for factor, step in zip(factors, own, strict=True)]

    def _as_floats(self, steps: Value) -> Value:
        builder, shorts = self.builder, vector(I16, self.lanes)
        if not self.format.has_float_steps:
            return builder.sitofp(steps, self.floats)
        # Moved to the top of a float16, whose exponent has a larger bias, an E4M3 number is 1/256 of itself.
        bits = builder.shl(builder.trunc(steps, shorts), filled(shorts, 7))
        return builder.fpext(builder.bitcast(bits, vector(ir.HalfType(), self.lanes)), self.floats)


class BlockSumTile(_IntegerTile):
    """A whole block is summed as integers. Groups of 16 would otherwise spend half their time in float32."""

    def block_totals(self, weights: Value, runs: Value, records: Value) -> Sums:
        builder, layout = self.builder, self.layout
        scale_steps, offset_steps = self.steps_of(weights)
        input_sums = builder.at(records, layout.record_sums_start)
        if self.format.zero and not layout.steps_weights:
            starts = self._stepped_input_sums(scale_steps, input_sums)
        else:
            starts = {cell: self.broadcast(I32, input_sums, cell[0]) for cell in self.cells}
        # A short tile needs more sums than it has cells, or each product would wait for the one before it.
        spare = min(layout.instructions.rows // len(self.cells), RUN_QUADS // self.dot.terms) - 1
        chains = [
            {cell: builder.variable(start) for cell, start in starts.items()},
            *(self._zeros() for _ in range(spare)),
        ]
        with builder.loop(self.format.groups) as group:
            steps = [self.read_steps(scale_steps, group, side) for side in SIDES]
            self.add_group(chains, runs, records, group, [self._paired(each, each) for each in steps])
        totals = {}
        for cell in self.cells:
            exact = reduce(builder.add, [builder.load(sums[cell]) for sums in chains])
            scales = self.read_halves(weights, 2 * cell[1] * self.lanes)
            totals[cell] = builder.fmul(builder.sitofp(exact, self.floats), scales)
        if self.format.has_offsets:
            for cell, exact in self._stepped_input_sums(offset_steps, input_sums).items():
                offsets = self.read_halves(weights, layout.offsets_start + 2 * cell[1] * self.lanes)
                totals[cell] = builder.multiply_add(builder.sitofp(exact, self.floats), offsets, totals[cell])
        return totals

    def _stepped_input_sums(self, steps: Value, input_sums: Value) -> Sums:
        """The sum of each group's step times its term in the record. One instruction takes two groups."""
        builder, sums = self.builder, self._zeros()
        with builder.loop(self.format.groups // 2) as pair:
            own, terms = builder.at(steps, pair, 2 * self.layout.panel), builder.at(builder.at(input_sums, 4), pair, 4)
            paired = [self._paired(self.read_steps(own, 0, side), self.read_steps(own, 1, side)) for side in SIDES]
            for (row, side), total in sums.items():
                both = builder.bitcast(self.broadcast(I32, terms, row), paired[side].type)
                builder.store(self.dot.add_shorts(builder.load(total), paired[side], both), total)
        return {cell: builder.load(total) for cell, total in sums.items()}

    def _zeros(self) -> Sums:
        return {cell: self.builder.variable(filled(self.ints, 0)) for cell in self.cells}

    def _paired(self, first: Value, second: Value) -> Value:
        """Each lane of both, as 16-bit neighbours."""
        shorts, count = vector(I16, 2 * self.lanes), 2 * self.lanes
        lanes = [lane + side * count for lane in range(0, count, 2) for side in SIDES]
        return self.builder.pick(self.builder.bitcast(first, shorts), lanes, self.builder.bitcast(second, shorts))
