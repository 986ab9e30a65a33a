"""Winograd's inner product, which trades half of the multiplications for as many additions.

    x * v + y * w  =  (x + w) * (y + v)  -  x * y  -  v * w

`x` and `y` are neighbouring activations, and `v` and `w` their weights. The second term is the same for every output,
and the third for every row, so in a band they cost little. The result is exactly the plain sum.

Zen 2 adds three vectors in the time that it multiplies one. The factors must be of 16 bits, or they would overflow.
"""

from warmchat.runners.cpu.kernels.jit import I32, call
from warmchat.runners.cpu.kernels.tiles.emit import Builder, Value


def factors(builder: Builder, weights: list[Value], activations: list[Value]) -> tuple[Value, Value]:
    """Of the first term. Each list has a quad's even values, and then its odd ones."""
    (v, w), (x, y) = weights, (builder.bitcast(each, weights[0].type) for each in activations)
    return builder.add(x, w), builder.add(y, v)


def activation_term(builder: Builder, integers: Value) -> Value:
    """The sum of the second terms, for a group's activations."""
    count = integers.type.count
    x, y = (builder.pick(integers, range(first, count, 2)) for first in (0, 1))
    return call(builder, f"llvm.vector.reduce.add.v{count // 2}i32", I32, builder.mul(x, y))
