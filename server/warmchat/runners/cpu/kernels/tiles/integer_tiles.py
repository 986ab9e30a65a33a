"""The tiles of quantised weights. They differ in how much they sum as integers, before they go on in float32."""

from abc import abstractmethod
from functools import reduce

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, I64
from warmchat.runners.cpu.kernels.tiles.dot import DotProducts
from warmchat.runners.cpu.kernels.tiles.emit import Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import RUN_INPUTS, RUN_QUADS, RUN_VECTORS, code_fields, run_vectors
from warmchat.runners.cpu.kernels.tiles.steps import Steps
from warmchat.runners.cpu.kernels.tiles.tile import EXPAND, SIDES, Cell, Tile

Sums = dict[Cell, Value]


class _IntegerTile(Tile):
    """Each block's total is multiplied by the scale of its activations, and added to the output."""

    def __init__(self, builder: Builder, layout: BlockLayout, height: int, *, is_expanded: bool) -> None:
        super().__init__(builder, layout, height, is_expanded=is_expanded)
        self.steps, self._is_stepped = Steps(builder, layout), is_expanded and layout.steps_weights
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
        builder, weights, size = self.builder, self.weights_of(block), self.layout.expanded_bytes
        if self.is_expanded:
            return builder.at(self.expanded, block, size)
        if not self.format.grid:
            return builder.at(weights, self.layout.codes_start)
        runs = builder.stack(self.bytes, size // self.layout.vector_bytes)
        builder.call(builder.module.get_global(EXPAND), [weights, I64(1), runs])
        return runs

    def add_group(self, chains: list[Sums], runs: Value, records: Value, group: Value, steps: list[Value]) -> None:
        """Add a group's products to `chains`, which take turns. `steps` is empty, or has one for each side."""
        builder, layout = self.builder, self.layout
        vectors = RUN_VECTORS if self._is_stepped else run_vectors(self.format)
        run_bytes, count = vectors * layout.vector_bytes, self.format.group // RUN_INPUTS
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
        index = 2 * quad + side
        if self._is_stepped:
            return self.dot.weights(self.builder.read(self.bytes, stored, index * self.layout.vector_bytes))
        codes = self.builder.unpack(self.bytes, stored, code_fields(self.format, index))
        return self.dot.weights(self.steps.times(codes, steps[side]) if self.layout.steps_weights else codes)


class GroupSumTile(_IntegerTile):
    """A group's products are summed as integers, and a block's groups in float32."""

    def block_totals(self, weights: Value, runs: Value, records: Value) -> Sums:
        builder, layout, format = self.builder, self.layout, self.format
        scale_steps, offset_steps = self.steps.of_block(weights)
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
        own = [self._as_floats(self.steps.read(steps, group, side)) for side in SIDES]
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
        scale_steps, offset_steps = self.steps.of_block(weights)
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
            self.add_group(chains, runs, records, group, self.steps.read_pairs(scale_steps, group, group))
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
            paired = self.steps.read_pairs(own, 0, 1)
            for (row, side), total in sums.items():
                both = builder.bitcast(self.broadcast(I32, terms, row), paired[side].type)
                builder.store(self.dot.add_shorts(builder.load(total), paired[side], both), total)
        return {cell: builder.load(total) for cell, total in sums.items()}

    def _zeros(self) -> Sums:
        return {cell: self.builder.variable(filled(self.ints, 0)) for cell in self.cells}
