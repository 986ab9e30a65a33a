"""A vector of float32 lanes for kernels. Offsets count elements from the start of a contiguous array."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, call, operation, pointer_to
from warmchat.runners.cpu.kernels.target import LANES, PREFETCH_LOCALITY

FLOATS = ir.VectorType(F32, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)
HALF_MAX = 65504.0


class VectorType(types.Type):  # type: ignore[misc]
    """Numba's name for FLOATS."""


VECTOR = VectorType("Vector")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def constant(value: float, kind: Any = FLOATS) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def emit_splat(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, I32(0))
    return builder.shuffle_vector(single, single, constant(0, INTS))


def emit_fma(builder: Any, a: Any, b: Any, addend: Any) -> Any:
    return call(builder, f"llvm.fma.v{LANES}f32", FLOATS, a, b, addend)


def emit_load_halves(builder: Any, base: Any, offset: Any) -> Any:
    return builder.fpext(builder.load(pointer_to(builder, base, offset, HALVES), align=2), FLOATS)


def emit_store(builder: Any, base: Any, offset: Any, value: Any) -> None:
    builder.store(value, pointer_to(builder, base, offset, value.type), align=2)


def emit_prefetch(builder: Any, base: Any, offset: Any, *, to_write: bool = False) -> None:
    access, locality, data = I32(int(to_write)), I32(PREFETCH_LOCALITY), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer_to(builder, base, offset, I8), access, locality, data)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    """The larger of two values, or `b` if `a` is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _clamp(builder: Any, value: Any, low: float, high: float) -> Any:
    raised = _larger(builder, value, constant(low))
    return builder.select(builder.fcmp_ordered("<", raised, constant(high)), raised, constant(high))


def _round(builder: Any, value: Any) -> Any:
    return call(builder, f"llvm.rint.v{LANES}f32", FLOATS, value)


def _reduce(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    width = LANES // 2
    while width:
        swapped = ir.Constant(INTS, [lane ^ width for lane in range(LANES)])
        value = combine(value, builder.shuffle_vector(value, value, swapped))
        width //= 2
    return builder.extract_element(value, I32(0))


@operation(VECTOR)
def splat(builder: Any, scalar: Any) -> Any:
    return emit_splat(builder, scalar if scalar.type == F32 else builder.fptrunc(scalar, F32))


@operation(VECTOR)
def load(builder: Any, base: Any, offset: Any) -> Any:
    return builder.load(pointer_to(builder, base, offset, FLOATS), align=4)


load_halves = operation(VECTOR)(emit_load_halves)
store = operation()(emit_store)
prefetch = operation()(emit_prefetch)
prefetch_to_write = operation()(lambda builder, base, offset: emit_prefetch(builder, base, offset, to_write=True))
fma = operation(VECTOR)(emit_fma)
larger = operation(VECTOR)(_larger)
add = operation(VECTOR)(lambda builder, a, b: builder.fadd(a, b))
subtract = operation(VECTOR)(lambda builder, a, b: builder.fsub(a, b))
multiply = operation(VECTOR)(lambda builder, a, b: builder.fmul(a, b))
divide = operation(VECTOR)(lambda builder, a, b: builder.fdiv(a, b))


@operation(types.float32)
def sum_lanes(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, builder.fadd)


@operation(types.float32)
def largest_lane(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, lambda a, b: _larger(builder, a, b))


@operation()
def store_halves(builder: Any, base: Any, offset: Any, stride: Any, value: Any) -> None:
    """Store as float16, `stride` apart. Values are kept finite, so a stale one times zero is zero."""
    bits = builder.bitcast(builder.fptrunc(_clamp(builder, value, -HALF_MAX, HALF_MAX), HALVES), SHORTS)
    for lane in range(LANES):
        index = builder.add(offset, builder.mul(stride, stride.type(lane)))
        builder.store(builder.extract_element(bits, I32(lane)), builder.gep(base, [index]))


@operation(VECTOR)
def exp2(builder: Any, power: Any) -> Any:
    """Two to the `power`, within 3e-6. Exactly 1 at zero, and exactly 0 below -64, which keeps denormals away."""
    clamped = _clamp(builder, power, -65.0, 126.0)
    whole = _round(builder, clamped)
    fraction = builder.fsub(clamped, whole)
    terms = [constant(math.log(2) ** order / math.factorial(order)) for order in range(6)]
    series = terms.pop()
    while terms:
        series = emit_fma(builder, series, fraction, terms.pop())
    exponent = builder.shl(builder.fptosi(whole, INTS), constant(23, INTS))
    scaled = builder.bitcast(builder.add(builder.bitcast(series, INTS), exponent), FLOATS)
    return builder.select(builder.fcmp_ordered("<", power, constant(-64.0)), constant(0.0), scaled)
