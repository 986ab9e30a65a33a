"""Chooses a format for each matrix under `--precision int4`, so that the model is no larger than its Q4_K_M file."""

from dataclasses import dataclass
from enum import IntEnum

from warmchat.models.spec import ModelSpec
from warmchat.models.weight_format import ROTATION, WeightFormat

FORMATS = tuple(WeightFormat(bits, ROTATION, ROTATION, zero=1 << (bits - 1), rotated=True) for bits in (4, 5, 6))
K_QUANT_BLOCK = 256
# Bits a weight in Q4_K_M: for most matrices, and for those that it keeps more exactly.
K_QUANT_BITS = (4.5, 6.5625)  # Q4_K and Q6_K
FALLBACK_BITS = (5.5, 8.5)  # Q5_0 and Q8_0, where the inputs do not fill blocks of K_QUANT_BLOCK
EXACT_SHARE = 0.4  # of the value and down projections that are kept more exactly; it varies with depth, up to a half


class Role(IntEnum):
    """In the order in which matrices are given another bit."""

    HEAD = 0
    QKV = 1
    ATTENTION_OUTPUT = 2
    DOWN = 3
    GATE_UP = 4


@dataclass(frozen=True)
class Projection:
    """The matrices that multiply one input. They share a format, so that a runner can join them."""

    role: Role
    modules: tuple[str, ...]
    outputs: int  # of all the matrices together
    inputs: int

    def bytes_in(self, weight_format: WeightFormat) -> int:
        return int(self.outputs * self.inputs * weight_format.bits_per_weight) // 8


def list_projections(spec: ModelSpec) -> list[Projection]:
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    projections = []
    for index, layer in enumerate(spec.layers):
        for role, names, outputs, inputs in (
            (Role.QKV, layer.attention.qkv, queries + 2 * keys, spec.hidden),
            (Role.ATTENTION_OUTPUT, (layer.attention.output,), spec.hidden, queries),
            (Role.GATE_UP, layer.mlp.gate_up, 2 * layer.mlp.width, spec.hidden),
            (Role.DOWN, (layer.mlp.down,), spec.hidden, layer.mlp.width),
        ):
            modules = tuple(spec.layer_prefix(index) + name for name in names)
            projections.append(Projection(role, modules, outputs, inputs))
    return [*projections, Projection(Role.HEAD, (spec.head,), spec.vocabulary, spec.hidden)]


def choose_formats(spec: ModelSpec) -> dict[Projection, WeightFormat]:
    """Start at 4 bits, and add a bit to one projection after another until the next would exceed Q4_K_M's size.

    No projection gets a sixth bit before all have a fifth, so a model has two formats at most.
    """
    projections = sorted(list_projections(spec), key=lambda each: each.role)
    formats = dict.fromkeys(projections, FORMATS[0])
    spare = sum(_q4_k_m_bytes(each, spec) - each.bytes_in(FORMATS[0]) for each in projections)
    for wider in FORMATS[1:]:
        for projection in projections:
            spare -= projection.bytes_in(wider) - projection.bytes_in(formats[projection])
            if spare < 0:
                return formats
            formats[projection] = wider
    return formats


def _q4_k_m_bytes(projection: Projection, spec: ModelSpec) -> float:
    """A little less than llama.cpp's quantiser spends on these matrices, averaged over the layers."""
    usual_bits, exact_bits = FALLBACK_BITS if projection.inputs % K_QUANT_BLOCK else K_QUANT_BITS
    exact_outputs = {
        Role.HEAD: projection.outputs,
        Role.QKV: EXACT_SHARE * spec.kv_heads * spec.head_size,
        Role.DOWN: EXACT_SHARE * projection.outputs,
    }.get(projection.role, 0)
    return projection.inputs * (usual_bits * projection.outputs + (exact_bits - usual_bits) * exact_outputs) / 8
