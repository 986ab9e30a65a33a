"""Generates the function that turns grid indices into runs of codes. `planes.py` describes both forms."""

from typing import Any

from llvmlite import ir

from warmchat.models.quantise.grids import Grid, load_grid
from warmchat.runners.cpu.kernels.jit import I16, I64, call
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import PATTERN_BITS, RUN_INPUTS, bit_fields, pattern_vectors, patterns

LOOK_UP = "look_up"
VPERMI2W = "llvm.x86.avx512.vpermi2var.hi.512"
PERMUTED = 64  # the entries that one such instruction chooses from
MOST_PERMUTED = 1024  # in a larger grid, plain loads are quicker
SIDE_BITS = (0x5555, 0xAAAA)  # where the plane of top bits has each side's


def emit_look_up(module: Any, layout: BlockLayout) -> None:
    """`look_up(weights, runs)`, which writes the runs of one block."""
    assert layout.format.grid
    _LookUp(Builder(module, LOOK_UP, BYTES, BYTES), layout, load_grid(layout.format.grid)).emit()


class _LookUp:
    def __init__(self, builder: Builder, layout: BlockLayout, grid: Grid) -> None:
        self._builder, self._layout, self._grid = builder, layout, grid
        self._shorts = vector(I16, 2 * layout.instructions.lanes)
        values = ir.Constant(ir.ArrayType(I16, len(grid.entries)), patterns(grid).tolist())
        table = ir.GlobalVariable(builder.module, values.type, "patterns")
        table.initializer, table.global_constant, table.linkage, table.align = values, True, "private", 64
        self._table = builder.bitcast(table, BYTES)

    def emit(self) -> None:
        builder = self._builder
        weights, runs = builder.function.args
        self._emit_block(builder.at(weights, self._layout.codes_start), runs)
        builder.ret_void()

    def _emit_block(self, stored: Value, runs: Value) -> None:
        """Each index is first unpacked to where its pattern belongs."""
        builder, grid, size = self._builder, self._grid, self._layout.vector_bytes
        run_count, each_run = self._layout.format.block // RUN_INPUTS, pattern_vectors(grid)
        count = run_count * each_run
        for index in range(count):
            fields = bit_fields(grid.index_bits, index, count, PATTERN_BITS)
            builder.write(builder.unpack(self._shorts, stored, fields), runs, (index + index // each_run) * size)
        signs = builder.at(stored, count * grid.index_bits // PATTERN_BITS, size)
        can_permute = self._layout.instructions.lanes == 16 and len(grid.entries) <= MOST_PERMUTED
        replace_indices = self._permute if can_permute else self._load_each
        with builder.loop(run_count) as run:
            own = builder.at(runs, run, (each_run + 1) * size)
            if grid.shares_top_bit:
                builder.write(self._shared_top_bits(own), own, each_run * size)
            else:
                builder.write(builder.read(self._shorts, builder.at(signs, run, size)), own, each_run * size)
            replace_indices(own, each_run)

    def _permute(self, indices: Value, count: int) -> None:
        """With AVX-512, permuting the whole table and choosing among the results is quicker than a gather."""
        builder, size = self._builder, self._layout.vector_bytes
        vectors = [builder.read(self._shorts, indices, index * size) for index in range(count)]

        def among(first: int, entries: int) -> list[Value]:
            if entries == PERMUTED:
                low, high = (builder.read(self._shorts, self._table, 2 * first + half) for half in (0, size))
                return [call(builder, VPERMI2W, self._shorts, low, each, high) for each in vectors]
            half = entries // 2
            choices = zip(vectors, among(first, half), among(first + half, half), strict=True)
            return [builder.select(self._has_bit(each, half), high, low) for each, low, high in choices]

        for index, found in enumerate(among(0, len(self._grid.entries))):
            builder.write(found, indices, index * size)

    def _load_each(self, indices: Value, count: int) -> None:
        """Arm has no gather, and AVX2's is slower than plain loads on many CPUs."""
        builder = self._builder
        for start in range(0, count * self._layout.vector_bytes, 16):
            found = filled(vector(I16, 8), 0)
            for lane in range(8):
                index = builder.zext(builder.read(I16, indices, start + 2 * lane), I64)
                if self._grid.shares_top_bit:
                    index = builder.and_(index, I64(len(self._grid.entries) - 1))
                found = builder.insert_element(found, builder.read(I16, builder.at(self._table, index, 2)), I64(lane))
            builder.write(found, indices, start)

    def _shared_top_bits(self, indices: Value) -> Value:
        builder, plane = self._builder, filled(self._shorts, 0)
        for side, bits in enumerate(SIDE_BITS):
            own = builder.read(self._shorts, indices, side * self._layout.vector_bytes)
            is_set = self._has_bit(own, len(self._grid.entries))
            plane = builder.select(is_set, builder.or_(plane, filled(self._shorts, bits)), plane)
        return plane

    def _has_bit(self, indices: Value, bit: int) -> Value:
        masked = self._builder.and_(indices, filled(self._shorts, bit))
        return self._builder.icmp_unsigned("!=", masked, filled(self._shorts, 0))
