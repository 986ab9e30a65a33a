"""An IR builder with the few shorthands that the generated functions use. Pointers count bytes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from warmchat.runners.cpu.kernels.jit import I8, I32, I64, call, pointer_to
from warmchat.runners.cpu.kernels.tiles.planes import Field

Value = Any  # an LLVM value
BYTES = I8.as_pointer()


def vector(kind: Any, count: int) -> Any:
    return ir.VectorType(kind, count)


def filled(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def integer(value: Value | int) -> Value:
    return I64(value) if isinstance(value, int) else value


class Builder(ir.IRBuilder):  # type: ignore[misc]
    def __init__(self, module: Any, name: str, *parameters: Any) -> None:
        """Starts a function that returns nothing."""
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        super().__init__(function.append_basic_block())

    def at(self, base: Value, offset: Value | int, stride: int = 1) -> Value:
        """The address `base + offset * stride`."""
        return self.gep(base, [I64(offset * stride) if isinstance(offset, int) else self.mul(offset, I64(stride))])

    def index(self, outer: Value | int, stride: int, inner: Value | int) -> Value:
        """`outer * stride + inner`."""
        return self.add(self.mul(integer(outer), I64(stride)), integer(inner))

    def quotient(self, value: Value | int, divisor: int) -> Value:
        return self.udiv(integer(value), I64(divisor))

    def read(self, kind: Any, base: Value, offset: int = 0) -> Value:
        return self.load(pointer_to(self, base, offset, kind), align=1)

    def write(self, value: Value, base: Value, offset: int = 0) -> None:
        self.store(value, pointer_to(self, base, offset, value.type), align=1)

    def variable(self, initial: Value) -> Value:
        return cgutils.alloca_once_value(self, initial)

    def stack(self, kind: Any, count: int) -> Value:
        """Room for `count` values, until the function returns."""
        with self.goto_entry_block():
            return self.bitcast(self.alloca(kind, count), BYTES)

    def unpack(self, kind: Any, stored: Value, fields: Sequence[Field]) -> Value:
        """Put a vector together from its bit planes. It is worked on in 32-bit lanes, as x86 cannot shift bytes."""
        bits, size = kind.element.width, kind.count * kind.element.width // 8
        ints = vector(I32, size // 4)
        value = filled(ints, 0)
        for field in fields:
            move = self.lshr if field.shift > field.position else self.shl
            moved = move(self.read(ints, stored, field.vector * size), filled(ints, abs(field.shift - field.position)))
            mask = field.mask(bits) << field.position
            value = self.or_(value, self.and_(moved, filled(ints, mask)))
        return self.bitcast(value, kind)

    def pick(self, source: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """These lanes of `source`, which `second` continues."""
        indices = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return self.shuffle_vector(source, source if second is None else second, indices)

    def splat(self, scalar: Value, count: int) -> Value:
        return self.pick(self.insert_element(ir.Constant(vector(scalar.type, 1), None), scalar, I32(0)), [0] * count)

    def multiply_add(self, a: Value, b: Value, addend: Value) -> Value:
        return call(self, f"llvm.fma.v{a.type.count}f32", a.type, a, b, addend)

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        """Gives the index. A loop of one turn is left out."""
        if isinstance(count, int) and count == 1:
            yield 0
            return
        with cgutils.for_range(self, integer(count)) as turn:
            yield turn.index
