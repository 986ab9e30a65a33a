"""Reads a block's steps, and multiplies codes by them where `BlockLayout.steps_weights`."""

from warmchat.runners.cpu.kernels.jit import I8, I16, I32
from warmchat.runners.cpu.kernels.tiles.emit import Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import BlockLayout
from warmchat.runners.cpu.kernels.tiles.planes import bit_fields
from warmchat.runners.cpu.kernels.tiles.tile import SIDES


class Steps:
    def __init__(self, builder: Builder, layout: BlockLayout) -> None:
        self._builder, self._layout, self._lanes = builder, layout, layout.instructions.lanes
        self._bytes, self._shorts = vector(I8, layout.vector_bytes), vector(I16, 2 * self._lanes)

    def of_block(self, weights: Value) -> tuple[Value, Value]:
        """Where its scale steps and offset steps lie as bytes. Narrower ones are unpacked onto the stack."""
        builder, layout, format = self._builder, self._layout, self._layout.format
        steps = stored = builder.at(weights, layout.steps_start)
        if format.step_bits < 8:
            steps = builder.stack(self._bytes, count := layout.step_count // layout.vector_bytes)
            for index in range(count):
                places = builder.unpack(self._bytes, stored, bit_fields(format.step_bits, index, count))
                above_lowest = builder.mul(places, filled(self._bytes, format.step_stride))
                values = builder.add(above_lowest, filled(self._bytes, format.lowest_step))
                builder.write(values, steps, index * layout.vector_bytes)
        return steps, builder.at(steps, format.has_scale_steps * format.groups * layout.panel)

    def read(self, steps: Value, group: Value, side: int) -> Value:
        """In 32 bits."""
        own, lanes = self._builder.at(steps, group, self._layout.panel), self._lanes
        return self._builder.sext(self._builder.read(vector(I8, lanes), own, side * lanes), vector(I32, lanes))

    def read_pairs(self, steps: Value, first: Value, second: Value) -> list[Value]:
        """For each side, the steps of these two groups as 16-bit neighbours."""
        builder, count = self._builder, self._shorts.count
        lanes = [lane + start for lane in range(0, count, 2) for start in (0, count)]

        def shorts(group: Value, side: int) -> Value:
            return builder.bitcast(self.read(steps, group, side), self._shorts)

        if first is second:  # shuffling one vector is quicker
            return [builder.pick(shorts(first, side), [lane % count for lane in lanes]) for side in SIDES]
        return [builder.pick(shorts(first, side), lanes, shorts(second, side)) for side in SIDES]

    def times(self, codes: Value, steps: Value) -> Value:
        """The bytes `step * (code - format.zero) + layout.zero`. Each lane of `steps` has its step twice."""
        builder, layout = self._builder, self._layout
        # Two bytes are multiplied as one 16-bit number. Both results fit in a byte, so any carries cancel out.
        shift = builder.mul(steps, filled(self._shorts, -0x101 * layout.format.zero))
        shift = builder.add(shift, filled(self._shorts, 0x101 * layout.zero))
        return builder.bitcast(
            builder.add(builder.mul(builder.bitcast(codes, self._shorts), steps), shift), self._bytes
        )
