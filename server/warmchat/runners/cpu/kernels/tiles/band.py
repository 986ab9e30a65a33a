"""Generates the function that multiplies many rows by one panel of quantised weights.

It goes through the panel a chunk at a time. Each chunk is unpacked once onto the stack, where it stays in the L1 cache
while every row meets it. A tile then has nothing to unpack.
"""

from collections.abc import Iterator
from typing import Any

from warmchat.runners.cpu.kernels.jit import I8, I64
from warmchat.runners.cpu.kernels.target import CACHE_LINE
from warmchat.runners.cpu.kernels.tiles.emit import BYTES, Builder, Value, filled, integer, vector
from warmchat.runners.cpu.kernels.tiles.integer_tiles import IntegerTile, Read
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import RUN_INPUTS
from warmchat.runners.cpu.kernels.tiles.tile import Prefetches

LEAST_TILES = 4  # with fewer, the prefetches would fall behind
CHUNK = 512  # inputs
AHEAD = 4096  # bytes between the next chunk and the weights being fetched


def has_band(layout: BlockLayout) -> bool:
    """Whether there is enough to work out in advance for a band to be quicker than a series of tiles."""
    return not layout.format.float_type and any(
        (layout.sums_shorts, layout.multiplies_pairs, layout.steps_weights, layout.format.grid)
    )


def emit_band(module: Any, name: str, layout: BlockLayout, kind: type[IntegerTile]) -> None:
    """`name(rows, records, panel, blocks, out)`, which writes float32 [row, output] to `out`, for whole tiles."""
    builder = Builder(module, name, I64, BYTES, BYTES, I64, BYTES)
    _Band(builder, layout, kind(builder, layout, layout.instructions.rows, in_band=True)).emit()
    builder.ret_void()


class _Band:
    def __init__(self, builder: Builder, layout: BlockLayout, tile: IntegerTile) -> None:
        self._builder, self._layout, self._tile = builder, layout, tile
        rows, self._records, _, self._blocks, self._out = builder.function.args
        self._tiles = builder.quotient(rows, layout.instructions.rows)
        self._chunk_blocks = max(1, CHUNK // layout.format.block)
        self._block = builder.variable(I64(0))  # of the chunk: the one being unpacked or multiplied

    def emit(self) -> None:
        builder, tile, most = self._builder, self._tile, self._chunk_blocks
        with builder.loop(builder.mul(self._tiles, I64(len(tile.cells)))) as index:
            builder.write(filled(tile.floats, 0), builder.at(self._out, index, self._layout.vector_bytes))
        pace = builder.udiv(builder.add(self._tiles, I64(CACHE_LINE * LEAST_TILES - 1)), self._tiles)
        with builder.loop(builder.quotient(builder.add(self._blocks, I64(most - 1)), most)) as chunk:
            first = builder.mul(chunk, I64(most))
            left = builder.sub(self._blocks, first)
            count = 1 if most == 1 else builder.select(builder.icmp_unsigned("<", left, I64(most)), left, I64(most))
            with builder.loop(count) as block:
                builder.store(integer(block), self._block)
                tile.open_block(tile.weights_of(builder.index(first, 1, block)), self._keep)
            weights = Prefetches(builder, [builder.at(tile.weights_of(builder.index(first, 1, most)), AHEAD)], pace)
            with builder.loop(self._tiles) as number:
                self._multiply(number, first, count, weights)

    def _keep(self, count: int, read: Read) -> Read:
        builder, size = self._builder, self._layout.vector_bytes

        def place(index: Value) -> Value:
            return builder.at(room, builder.index(builder.load(self._block), count, index), len(values) * size)

        def read_kept(index: Value) -> Iterator[Value]:
            start = place(index)
            return (builder.read(value.type, start, number * size) for number, value in enumerate(values))

        with builder.loop(count) as index:
            values = list(read(index))
            room = builder.stack(vector(I8, size), self._chunk_blocks * count * len(values))
            start = place(index)
            for number, value in enumerate(values):
                builder.write(value, start, number * size)
        return read_kept

    def _multiply(self, number: Value, first: Value, count: Value, weights: Prefetches) -> None:
        """Add the products of the chunk, which has `count` blocks from `first` on, to one tile's results."""
        builder, layout, tile = self._builder, self._layout, self._tile
        rows, runs = layout.instructions.rows, layout.format.block // RUN_INPUTS
        out, start = builder.at(self._out, number, 4 * rows * layout.panel), builder.mul(number, self._blocks)
        with builder.loop(count) as block:
            builder.store(integer(block), self._block)
            records = tile.records_of(builder.add(start, builder.index(first, 1, block)))
            later = Prefetches(
                builder, [builder.at(records, self._blocks, rows * layout.record_bytes)], I64(CACHE_LINE)
            )

            def prefetch(part: int, parts: int) -> None:
                weights.emit(layout.block_bytes / runs / LEAST_TILES, part, parts)
                later.emit(rows * layout.record_bytes / runs, part, parts)

            tile.add_block(records, out, prefetch)
