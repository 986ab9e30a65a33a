"""Multiplies bytes, and looks bytes up in a table, with each instruction set's own instructions."""

from llvmlite import ir

from warmchat.runners.cpu.kernels.jit import I8, I16, I32, call
from warmchat.runners.cpu.kernels.target import X86
from warmchat.runners.cpu.kernels.tiles.emit import Builder, Value, filled, vector
from warmchat.runners.cpu.kernels.tiles.layout import LARGEST_ACTIVATION, LARGEST_SHORT, BlockLayout

MOST_TERMS = 8
ARM_BYTES = 16  # in a NEON register


class DotProducts:
    """Each 32-bit lane of a product is the sum of that lane's weights, each times an activation."""

    def __init__(self, builder: Builder, layout: BlockLayout) -> None:
        self._builder, self._layout, self._dot = builder, layout, layout.instructions.dot
        self._lanes = lanes = layout.instructions.lanes
        self._ints, self._shorts, self._bytes = vector(I32, lanes), vector(I16, 2 * lanes), vector(I8, 4 * lanes)

    def weights(self, codes: Value) -> list[Value]:
        """What `add` takes for a vector of codes: one vector of bytes, or the even and the odd ones in 16 bits."""
        builder, is_signed = self._builder, self._layout.is_signed
        if levels := self._layout.format.levels:
            codes = self._look_up(codes, [level - 128 * is_signed for level in levels])
        elif is_signed:
            codes = builder.xor(codes, filled(self._bytes, -128))
        if not self._layout.is_wide:
            return [codes]
        pairs = builder.bitcast(codes, self._shorts)
        return [builder.and_(pairs, filled(self._shorts, 255)), builder.lshr(pairs, filled(self._shorts, 8))]

    @property
    def terms(self) -> int:
        """The vectors of codes whose products are summed in 16 bits, where `BlockLayout.sums_shorts`."""
        layout, quads = self._layout, self._layout.format.group // 4
        if layout.centres_shorts:
            return quads
        fitting = LARGEST_SHORT // (2 * layout.highest_byte * LARGEST_ACTIVATION)
        return next(count for count in (MOST_TERMS, 4, 2, 1) if count <= fitting and quads % count == 0)

    def add(self, total: Value, weights: Value, activations: Value) -> Value:
        """Add the products of a vector of weights, and of the 32 bits of activations that are in every lane.

        Where `BlockLayout.sums_shorts`, a lane of `total` is two sums of 16 bits, which `widen` takes.
        """
        add_one = {
            "vpdpbusd": self._add_vnni,
            "vpmaddubsw": self.add_shorts if self._layout.is_wide else self._add_to_shorts,
            "sdot": self._add_sdot,
            "portable": self._add_portable,
        }[self._dot]
        return add_one(total, weights, self._builder.bitcast(activations, weights.type))

    def widen(self, total: Value, shorts: Value, steps: Value | None) -> Value:
        """Add both of each lane's sums to `total`. Each lane of `steps`, which multiply them, has its step twice."""
        return self.add_shorts(total, self._builder.bitcast(shorts, self._shorts), steps or filled(self._shorts, 1))

    def add_shorts(self, total: Value, left: Value, right: Value) -> Value:
        """Add the two products of signed 16-bit values in each lane."""
        builder = self._builder
        if self._dot in ("vpdpbusd", "vpmaddubsw"):
            return self._pinned(builder.add(total, self._x86("pmadd.wd", "pmaddw.d", self._ints, left, right)))
        return self._add_portable(total, left, right)

    def _x86(self, avx2_name: str, avx512_name: str, result: Value, *arguments: Value) -> Value:
        name = f"avx512.{avx512_name}.512" if self._lanes == 16 else f"avx2.{avx2_name}"
        return call(self._builder, f"llvm.x86.{name}", result, *arguments)

    def _add_vnni(self, total: Value, weights: Value, activations: Value) -> Value:
        operands = (self._builder.bitcast(each, self._ints) for each in (weights, activations))
        return call(self._builder, f"llvm.x86.avx512.vpdpbusd.{32 * self._lanes}", self._ints, total, *operands)

    def _add_to_shorts(self, total: Value, weights: Value, activations: Value) -> Value:
        builder, products = self._builder, self._x86("pmadd.ub.sw", "pmaddubs.w", self._shorts, weights, activations)
        return self._pinned(builder.bitcast(builder.add(builder.bitcast(total, self._shorts), products), self._ints))

    def _pinned(self, total: Value) -> Value:
        """Keep LLVM from regrouping the sum, which takes more than AVX2's 16 registers. This emits no instruction."""
        if self._lanes == 16 or not X86:
            return total
        return self._builder.asm(ir.FunctionType(total.type, [total.type]), "", "=x,0", [total], side_effect=True)

    def _add_sdot(self, total: Value, weights: Value, activations: Value) -> Value:
        halves = zip(self._halves(total), self._halves(weights), self._halves(activations), strict=True)
        sums = [call(self._builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", vector(I32, 4), *half) for half in halves]
        return self._builder.pick(sums[0], range(self._lanes), sums[1])

    def _add_portable(self, total: Value, weights: Value, activations: Value) -> Value:
        builder, count = self._builder, weights.type.count
        wide, terms = vector(ir.IntType(2 * weights.type.element.width), count), count // self._lanes
        products = builder.mul(builder.sext(weights, wide), builder.sext(activations, wide))
        for first in range(terms):
            total = builder.add(total, builder.sext(builder.pick(products, range(first, count, terms)), self._ints))
        return total

    def _look_up(self, codes: Value, table: list[int]) -> Value:
        builder, sixteen = self._builder, table * (16 // len(table))
        if self._dot == "sdot":
            levels = ir.Constant(vector(I8, ARM_BYTES), sixteen)
            low, high = (
                call(builder, "llvm.aarch64.neon.tbl1.v16i8", levels.type, levels, half) for half in self._halves(codes)
            )
            return builder.pick(low, range(2 * ARM_BYTES), high)
        if self._dot == "portable":
            found = filled(self._bytes, 0)
            for code, level in enumerate(table):
                is_code = builder.icmp_unsigned("==", codes, filled(self._bytes, code))
                found = builder.select(is_code, filled(self._bytes, level), found)
            return found
        levels = ir.Constant(self._bytes, sixteen * (self._lanes // 4))
        return self._x86("pshuf.b", "pshuf.b", self._bytes, levels, codes)

    def _halves(self, value: Value) -> list[Value]:
        half = value.type.count // 2
        return [self._builder.pick(value, range(first, first + half)) for first in (0, half)]
