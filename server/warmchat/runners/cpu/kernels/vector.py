"""A vector of float32 lanes for kernels. Offsets count elements from the start of a contiguous array."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import models, register_model

from warmchat.runners.cpu.kernels.jit import F32, I8, I16, I32, I64, call, operation, pointer_to
from warmchat.runners.cpu.kernels.target import LANES, PREFETCH_LOCALITY

FLOATS = ir.VectorType(F32, LANES)
HALVES = ir.VectorType(ir.HalfType(), LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)
HALF_MAX = 65504.0
MINIMAX_CUBIC = (0.99992806, 0.69326102, 0.24261136, 0.05517155)  # the nearest to 2**x from -0.5 to 0.5
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which is left in the low bits of the sum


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


def _rounded_bits(builder: Any, value: Any) -> Any:
    """Each lane's low bits are its nearest whole number."""
    return builder.bitcast(builder.fadd(value, constant(ROUNDER)), INTS)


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


@operation(VECTOR)
def load_ints(builder: Any, base: Any, offset: Any) -> Any:
    return builder.sitofp(builder.load(pointer_to(builder, base, offset, INTS), align=4), FLOATS)


@operation(VECTOR)
def load_bfloats(builder: Any, base: Any, offset: Any) -> Any:
    bits = builder.zext(builder.load(pointer_to(builder, base, offset, SHORTS), align=2), INTS)
    return builder.bitcast(builder.shl(bits, constant(16, INTS)), FLOATS)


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
def store_halves(builder: Any, base: Any, offset: Any, value: Any) -> None:
    """Store as float16, and keep the values finite."""
    emit_store(builder, base, offset, builder.fptrunc(_clamp(builder, value, -HALF_MAX, HALF_MAX), HALVES))


@operation()
def store_codes(builder: Any, base: Any, offset: Any, value: Any) -> None:
    """Store each lane's nearest whole number in 16 bits."""
    emit_store(builder, base, offset, builder.trunc(_rounded_bits(builder, value), SHORTS))


@operation()
def store_code_panel(builder: Any, base: Any, offset: Any, left: Any, right: Any) -> None:
    """`store_codes` for two vectors, in one shuffle."""
    sides = (builder.bitcast(_rounded_bits(builder, each), ir.VectorType(I16, 2 * LANES)) for each in (left, right))
    low_halves = ir.Constant(ir.VectorType(I32, 2 * LANES), list(range(0, 4 * LANES, 2)))
    emit_store(builder, base, offset, builder.shuffle_vector(*sides, low_halves))


@operation()
def scatter_codes(builder: Any, base: Any, offset: Any, member: Any, pair: Any, is_int8: Any, value: Any) -> None:
    """`store_codes`, with the lanes of a pair `member` codes apart, and the pairs `pair` codes apart."""
    bits = _rounded_bits(builder, value)
    with builder.if_else(builder.trunc(is_int8, ir.IntType(1))) as branches:
        for branch, kind in zip(branches, (I8, I16), strict=True):
            with branch:
                codes = builder.gep(builder.bitcast(base, kind.as_pointer()), [offset])
                for lane in range(LANES):
                    index = builder.add(builder.mul(pair, I64(lane // 2)), builder.mul(member, I64(lane % 2)))
                    code = builder.trunc(builder.extract_element(bits, I32(lane)), kind)
                    builder.store(code, builder.gep(codes, [index]))


@operation(VECTOR)
def hadamard(builder: Any, value: Any) -> Any:
    """The Walsh-Hadamard transform of the lanes, not normalised."""
    for width in (1 << power for power in range(LANES.bit_length() - 1)):
        others = builder.shuffle_vector(value, value, ir.Constant(INTS, [lane ^ width for lane in range(LANES)]))
        signs = ir.Constant(FLOATS, [-1.0 if lane & width else 1.0 for lane in range(LANES)])
        value = emit_fma(builder, value, signs, others)
    return value


def _times_power(builder: Any, terms: Sequence[float], fraction: Any, whole: Any) -> Any:
    """A polynomial in `fraction`, times two to the number in the low bits of `whole`; or 0 if that is below -64."""
    series = constant(terms[-1])
    for term in reversed(terms[:-1]):
        series = emit_fma(builder, series, fraction, constant(term))
    exponent = builder.shl(builder.bitcast(whole, INTS), constant(23, INTS))
    scaled = builder.bitcast(builder.add(builder.bitcast(series, INTS), exponent), FLOATS)
    return builder.select(builder.fcmp_ordered(">=", whole, constant(ROUNDER - 64)), scaled, constant(0.0))


@operation(VECTOR)
def exp2(builder: Any, power: Any) -> Any:
    """Two to the `power`, within 3e-6. Exactly 1 at zero, and exactly 0 below -65, which keeps denormals away."""
    power = builder.select(builder.fcmp_ordered(">", power, constant(126.0)), constant(126.0), power)
    whole = builder.fadd(power, constant(ROUNDER))
    terms = [math.log(2) ** order / math.factorial(order) for order in range(6)]
    return _times_power(builder, terms, builder.fsub(power, builder.fsub(whole, constant(ROUNDER))), whole)


@operation(VECTOR)
def rough_exp2(builder: Any, power: Any, top: Any) -> Any:
    """`exp2(power - top)` within 8e-5, in half the time. `top` is a whole number, and at least `power - 1`."""
    shift = builder.fsub(constant(ROUNDER), top)
    whole = builder.fadd(power, shift)
    return _times_power(builder, MINIMAX_CUBIC, builder.fsub(power, builder.fsub(whole, shift)), whole)


@operation(VECTOR)
def whole_exp2(builder: Any, power: Any) -> Any:
    """`exp2` of a whole number that is not positive, which is exact."""
    return _times_power(builder, [1.0], None, builder.fadd(power, constant(ROUNDER)))
