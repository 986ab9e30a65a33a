"""Chooses a format for each matrix under `--precision int4`, so that the model is no larger than its Q4_K_M file."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

from warmchat.models.quantise.weight_format import ROTATION, WeightFormat
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.projections import module_of
from warmchat.models.weights.experts import DOWN, first_parameter

FORMATS = tuple(WeightFormat(bits, ROTATION, ROTATION, zero=1 << (bits - 1), rotated=True) for bits in (4, 5, 6))
K_QUANT_BLOCK = 256
# Bits a weight in Q4_K_M: for most matrices, and for those that it keeps more exactly.
K_QUANT_BITS = (4.5, 6.5625)  # Q4_K and Q6_K
FALLBACK_BITS = (5.5, 8.5)  # Q5_0 and Q8_0, where the inputs do not fill blocks of K_QUANT_BLOCK
EXACT_SHARE = 0.4  # of the value and down projections that are kept more exactly; it varies with depth, up to a half


class Role(IntEnum):
    """In the order in which matrices are given another bit."""

    HEAD = 0
    QKV = 1  # or the input of a recurrent mixer
    ATTENTION_OUTPUT = 2
    DOWN = 3
    GATE_UP = 4


@dataclass(frozen=True)
class Projection:
    """The matrices that multiply one input. They share a format, so that a runner can join them."""

    role: Role
    names: tuple[str, ...]  # of the parameters
    outputs: int  # of all the matrices together
    inputs: int

    def bytes_in(self, weight_format: WeightFormat) -> int:
        return int(self.outputs * self.inputs * weight_format.bits_per_weight) // 8


def list_projections(spec: ModelSpec) -> list[Projection]:
    """Routers and the small matrices of per-layer inputs are left out, as they keep more bits."""
    projections, hidden = [], spec.hidden

    def add(role: Role, index: int, modules: Iterable[str], outputs: int, inputs: int, ending: str = ".weight") -> None:
        names = dict.fromkeys(spec.layer_prefix(index) + module + ending for module in modules)
        projections.append(Projection(role, tuple(names), outputs, inputs))

    for index, layer in enumerate(spec.layers):
        if layer.mixer:
            parts = spec.mixer_inputs(layer)
            modules = [module_of(source) for part in parts for source in part.sources]
            add(Role.QKV, index, modules, sum(part.outputs for part in parts), hidden)
            add(Role.ATTENTION_OUTPUT, index, [layer.mixer.output], hidden, spec.mixer_width(layer))
        if mlp := layer.mlp:
            add(Role.GATE_UP, index, mlp.gate_up, (1 + mlp.is_gated) * mlp.width, hidden)
            add(Role.DOWN, index, [mlp.down], hidden, mlp.width)
        if experts := layer.experts:
            outputs = (1 + experts.is_gated) * experts.count * experts.width
            add(Role.GATE_UP, index, [experts.module], outputs, hidden, f".{first_parameter(experts)}")
            add(Role.DOWN, index, [experts.module], experts.count * hidden, experts.width, f".{DOWN}")
    return [*projections, Projection(Role.HEAD, (f"{spec.head}.weight",), spec.vocabulary, hidden)]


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
