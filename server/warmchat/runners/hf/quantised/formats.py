"""Which parameters stay quantised on transformers' own layers, and their size. It needs only the config."""

import math

from warmchat.models.quantise.int4_formats import FORMATS
from warmchat.models.quantise.weight_format import INT8, WeightFormat
from warmchat.models.reference.skeleton import Skeleton

FOUR_BITS, FIVE_BITS, SIX_BITS = FORMATS


def matrix_names(skeleton: Skeleton) -> frozenset[str]:
    """A router stays in floats, as rounding would turn its close choices."""
    return (skeleton.linear - skeleton.routers) | skeleton.experts


def float_matrix_format(skeleton: Skeleton, name: str, precision: str) -> WeightFormat:
    """For a matrix that is stored as floats. `int4` has more bits where the fused runner adds them first."""
    if precision != "int4":
        return INT8
    if name == skeleton.head:
        return SIX_BITS
    outputs, inputs = skeleton.shapes[name][-2:][:: -1 if name in skeleton.transposed else 1]
    return FOUR_BITS if name in skeleton.experts or outputs > inputs else FIVE_BITS


def matrix_bytes(skeleton: Skeleton, precision: str) -> int:
    bits = (
        skeleton.size(name) * float_matrix_format(skeleton, name, precision).bits_per_weight
        for name in matrix_names(skeleton)
    )
    return math.ceil(sum(bits) / 8)
