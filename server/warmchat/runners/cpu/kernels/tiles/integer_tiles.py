"""The tiles of quantised weights. They differ in how much they sum as integers, before they go on in float32."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import cycle, islice

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32
from warmchat.runners.cpu.kernels.tiles import pairs
from warmchat.runners.cpu.kernels.tiles.dot import DotProducts
from warmchat.runners.cpu.kernels.tiles.emit import Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.grid import LOOK_UP
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import RUN_INPUTS, RUN_QUADS, RUN_VECTORS, code_fields, run_vectors
from warmchat.runners.cpu.kernels.tiles.steps import Steps
from warmchat.runners.cpu.kernels.tiles.tile import SIDES, Cell, Tile

Sums = dict[Cell, Value]
Read = Callable[[Value], Iterable[Value]]  # emits the code for the vectors of a block's group or run, by its index
Keep = Callable[[int, Read], Read]  # is given how many indices there are, and may work out their vectors in advance
Prefetch = Callable[[int, int], None]  # emits one of so many shares of a run's prefetches


class IntegerTile(Tile):
    """Each block's total is multiplied by the scale of its activations, and added to the output.

    `open_block` says how to read a block's weights, and `block_totals` multiplies them. A tile of its own unpacks them
    as it goes. The tile of a band has them kept; see `band.py`.
    """

    def __init__(self, builder: Builder, layout: BlockLayout, height: int, *, in_band: bool = False) -> None:
        super().__init__(builder, layout, height)
        self.in_pairs = in_band and layout.multiplies_pairs
        self.steps, self.dot = Steps(builder, layout), DotProducts(builder, layout)
        self._bytes, self._group_runs = vector(I8, layout.vector_bytes), self.format.group // RUN_INPUTS

    def emit(self) -> None:
        layout = self.layout
        run_bytes = self.format.code_bits_per_weight * RUN_INPUTS * layout.panel / 8
        with self.each_block() as (weights, records, out, prefetches):
            prefetches.emit(layout.codes_start)
            self.open_block(weights, lambda _, read: read)
            self.add_block(records, out, partial(prefetches.emit, run_bytes))

    def add_block(self, records: Value, out: Value, prefetch: Prefetch) -> None:
        builder = self.builder
        for cell, total in self.block_totals(records, prefetch):
            scale = self.broadcast(F32, builder.at(records, self.layout.record_scale_start), cell[0])
            place = self.place(out, cell)
            builder.write(builder.multiply_add(total, scale, builder.read(self.floats, place)), place)

    def open_block(self, weights: Value, keep: Keep) -> None:
        builder, layout, format = self.builder, self.layout, self.format
        scale_steps, offset_steps = self.steps.of_block(weights)
        runs = builder.at(weights, layout.codes_start)
        if format.grid:
            runs = builder.stack(self._bytes, format.block // RUN_INPUTS * run_vectors(format))
            builder.call(builder.module.get_global(LOOK_UP), [weights, runs])
        self._codes = keep(format.block // RUN_INPUTS, partial(self._unpack, runs, scale_steps))
        self.open_factors(weights, scale_steps, offset_steps, keep)

    @abstractmethod
    def open_factors(self, weights: Value, scale_steps: Value, offset_steps: Value, keep: Keep) -> None: ...

    @abstractmethod
    def block_totals(self, records: Value, prefetch: Prefetch) -> Iterable[tuple[Cell, Value]]: ...

    def _unpack(self, runs: Value, scale_steps: Value, run: Value) -> Iterator[Value]:
        """[quad, side, what `DotProducts.add` takes]. A quad is the four inputs that share a 32-bit lane."""
        builder, layout, steps = self.builder, self.layout, []
        if layout.steps_weights:
            group = builder.quotient(run, self._group_runs)
            steps = self.steps.read_pairs(scale_steps, group, group)
        stored = builder.at(runs, run, run_vectors(self.format) * layout.vector_bytes)
        for index in range(RUN_VECTORS):
            codes = builder.unpack(self._bytes, stored, code_fields(self.format, index))
            yield from self.dot.weights(self.steps.times(codes, steps[index % 2]) if steps else codes)

    def _quads(self, records: Value, run: Value, prefetch: Prefetch) -> Iterator[Callable[[Sums], None]]:
        """For each quad of a run, what adds its products to some variables."""
        builder, width, codes = self.builder, self.layout.activation_bytes, iter(self._codes(run))

        def add(quad: int, sums: Sums) -> None:
            # A burst of prefetches would fill the queue of misses, and stall the loads that follow it.
            prefetch(quad, RUN_QUADS)
            weights = [list(islice(codes, width)) for _ in SIDES]
            start = builder.at(builder.at(records, run, RUN_INPUTS * width), quad, 4 * width)
            for row in range(len(sums) // len(SIDES)):
                activations = [self.broadcast(I32, builder.at(start, part, 4), row) for part in range(width)]
                for side in SIDES:
                    total, products = builder.load(sums[row, side]), list(zip(weights[side], activations, strict=True))
                    for factors in [pairs.factors(builder, weights[side], activations)] if self.in_pairs else products:
                        total = self.dot.add(total, *factors)
                    builder.store(total, sums[row, side])

        return (partial(add, quad) for quad in range(RUN_QUADS))

    def add_group(self, chains: list[Sums], records: Value, group: Value, prefetch: Prefetch) -> None:
        """Add a group's products to `chains`, which take turns."""
        with self.builder.loop(self._group_runs) as index:
            run = self.builder.index(group, self._group_runs, index)
            for add, sums in zip(self._quads(records, run, prefetch), cycle(chains)):
                add(sums)

    def add_group_through_shorts(
        self, sums: Sums, records: Value, group: Value, prefetch: Prefetch, steps: Read | None = None
    ) -> None:
        """The same where `BlockLayout.sums_shorts`. `steps` reads what multiplies a group's products on each side."""
        builder, layout, terms = self.builder, self.layout, self.dot.terms
        unrolled = max(1, terms // RUN_QUADS)
        with builder.loop(self._group_runs // unrolled) as index:
            runs = (builder.index(group, self._group_runs, builder.index(index, unrolled, i)) for i in range(unrolled))
            for number, add in enumerate(add for run in runs for add in self._quads(records, run, prefetch)):
                if number % terms == 0:
                    shorts = self.variables(self.group_terms(records, group) if layout.centres_shorts else None)
                add(shorts)
                if (number + 1) % terms == 0:
                    factors = list(steps(group)) if steps else [None] * len(SIDES)
                    for cell, total in sums.items():
                        widened = self.dot.widen(builder.load(total), builder.load(shorts[cell]), factors[cell[1]])
                        builder.store(widened, total)

    def group_terms(self, records: Value, index: Value, kind: Value = I32) -> Sums:
        """One of the 32-bit terms that the records end with, in every lane."""
        address = self.builder.at(self.builder.at(records, self.layout.record_sums_start), index, 4)
        return {cell: self.broadcast(kind, address, cell[0]) for cell in self.cells}

    def variables(self, starts: Sums | None = None) -> Sums:
        """By default, of integer zeros."""
        return {cell: self.builder.variable(starts[cell] if starts else filled(self.ints, 0)) for cell in self.cells}


class GroupSumTile(IntegerTile):
    """A group's products are summed as integers, and a block's groups in float32."""

    def open_factors(self, weights: Value, scale_steps: Value, offset_steps: Value, keep: Keep) -> None:
        format = self.format
        if self.in_pairs:
            self._terms = keep(format.groups, self._weight_terms)
        self._scales = keep(format.groups, partial(self._factors, weights, format.has_scale_steps and scale_steps))
        if format.has_offsets:
            halves = self.builder.at(weights, self.layout.offsets_start)
            self._offsets = keep(
                format.groups, partial(self._factors, halves, format.has_offset_steps and offset_steps)
            )

    def block_totals(self, records: Value, prefetch: Prefetch) -> Iterable[tuple[Cell, Value]]:
        builder, layout, format = self.builder, self.layout, self.format
        totals = self.variables(dict.fromkeys(self.cells, filled(self.floats, -0.0)))
        with builder.loop(format.groups) as group:
            sums = self.variables(self._starts(records, group))
            if layout.sums_shorts:
                self.add_group_through_shorts(sums, records, group, prefetch)
            else:
                self.add_group([sums], records, group, prefetch)
            scales = list(self._scales(group))
            for cell, total in totals.items():
                exact = builder.sitofp(builder.load(sums[cell]), self.floats)
                builder.store(builder.multiply_add(exact, scales[cell[1]], builder.load(total)), total)
            if format.has_offsets:
                offsets = list(self._offsets(group))
                for cell, negated_sum in self.group_terms(records, group, F32).items():
                    total = totals[cell]
                    builder.store(builder.multiply_add(negated_sum, offsets[cell[1]], builder.load(total)), total)
        return [(cell, builder.load(total)) for cell, total in totals.items()]

    def _starts(self, records: Value, group: Value) -> Sums | None:
        if not self.in_pairs:
            return self.group_terms(records, group) if self.layout.excess and not self.layout.centres_shorts else None
        starts, terms = (
            self.group_terms(records, self.builder.index(1, self.format.groups, group)),
            list(self._terms(group)),
        )
        return {cell: self.builder.sub(start, terms[cell[1]]) for cell, start in starts.items()}

    def _weight_terms(self, group: Value) -> list[Value]:
        """For each side, the sum of a group's third terms in `pairs.py`."""
        builder, totals = self.builder, [self.builder.variable(filled(self.ints, 0)) for _ in SIDES]
        with builder.loop(self._group_runs) as index:
            codes = list(self._codes(builder.index(group, self._group_runs, index)))
            for total, even, odd in zip(cycle(totals), codes[::2], codes[1::2]):
                builder.store(self.dot.add_shorts(builder.load(total), even, odd), total)
        return [builder.load(total) for total in totals]

    def _factors(self, halves: Value, steps: Value, group: Value) -> list[Value]:
        """A group's scales or offsets, for each side. `steps` is false if the format has none."""
        builder, factors = self.builder, [self.read_halves(halves, 2 * side * self.lanes) for side in SIDES]
        if not steps:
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


class BlockSumTile(IntegerTile):
    """A whole block is summed as integers, which takes fewer of the multipliers than a float32 sum of its groups."""

    def open_factors(self, weights: Value, scale_steps: Value, offset_steps: Value, keep: Keep) -> None:
        builder, layout, format, steps = self.builder, self.layout, self.format, self.steps
        starts = (0, layout.offsets_start)[: 1 + format.has_offsets]
        halves = [start + 2 * side * self.lanes for start in starts for side in SIDES]
        self._factors = keep(1, lambda _: [self.read_halves(weights, each) for each in halves])
        if layout.steps_sums:
            self._steps = keep(format.groups, lambda group: [steps.read(scale_steps, group, side) for side in SIDES])
        elif not layout.steps_weights:
            self._steps = keep(format.groups, lambda group: steps.read_pairs(scale_steps, group, group))
        if format.has_offsets or not layout.steps_weights:
            own = offset_steps if format.has_offsets else scale_steps
            self._step_pairs = keep(
                format.groups // 2, lambda pair: steps.read_pairs(builder.at(own, pair, 2 * layout.panel), 0, 1)
            )

    def block_totals(self, records: Value, prefetch: Prefetch) -> Iterable[tuple[Cell, Value]]:
        builder, layout = self.builder, self.layout
        chains = [self.variables(self._starts(records))]
        if layout.steps_weights:  # a short tile needs more sums than cells, or each product would wait for the last
            chains += [self.variables() for _ in range(min(layout.instructions.rows // len(self.cells), RUN_QUADS) - 1)]
        with builder.loop(self.format.groups) as group:
            if layout.steps_weights:
                self.add_group(chains, records, group, prefetch)
            elif layout.steps_sums:
                self._add_stepped_sums(chains[0], records, group, prefetch)
            else:
                self.add_group_through_shorts(chains[0], records, group, prefetch, self._steps)
        stepped = self._stepped_input_sums(records) if self.format.has_offsets else None
        factors = list(self._factors(0))
        for cell in self.cells:
            exact = reduce(builder.add, [builder.load(sums[cell]) for sums in chains])
            total = builder.fmul(builder.sitofp(exact, self.floats), factors[cell[1]])
            if stepped:
                total = builder.multiply_add(builder.sitofp(stepped[cell], self.floats), factors[2 + cell[1]], total)
            yield cell, total

    def _starts(self, records: Value) -> Sums | None:
        if self.layout.steps_weights:
            return self.group_terms(records, 0)
        return self._stepped_input_sums(records) if self.format.zero else None

    def _add_stepped_sums(self, totals: Sums, records: Value, group: Value, prefetch: Prefetch) -> None:
        builder, sums = self.builder, self.variables()
        self.add_group([sums], records, group, prefetch)
        steps = list(self._steps(group))
        for cell, total in totals.items():
            builder.store(
                builder.add(builder.load(total), builder.mul(builder.load(sums[cell]), steps[cell[1]])), total
            )

    def _stepped_input_sums(self, records: Value) -> Sums:
        """The sum of each group's step times its term in the record. One instruction takes two groups."""
        builder, sums = self.builder, self.variables()
        with builder.loop(self.format.groups // 2) as pair:
            paired = list(self._step_pairs(pair))
            for cell, terms in self.group_terms(records, builder.index(pair, 1, 1)).items():
                steps, total = paired[cell[1]], sums[cell]
                builder.store(
                    self.dot.add_shorts(builder.load(total), steps, builder.bitcast(terms, steps.type)), total
                )
        return {cell: builder.load(total) for cell, total in sums.items()}
