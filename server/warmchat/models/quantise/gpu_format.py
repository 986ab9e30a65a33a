"""How the weights of a `WeightFormat` are stored on a GPU. `runners/cuda/kernels/codes.py` reads them."""

import math
from dataclasses import dataclass

from warmchat.models.quantise.weight_format import WeightFormat

MAX_GROUP = 128  # a tile holds whole groups
STEPPED_BLOCK = 256  # the only size of block whose steps are kept apart from its scale


@dataclass(frozen=True, slots=True)
class GpuFormat:
    field_bits: int  # of a float, or of a code once it is loaded: 4 or 8
    code_bits: int  # of a stored code; a grid's indices are not kept, so its codes take their full width
    group: int = 0  # 0 for floats
    step_bits: int = 0  # a group's byte has one step of 8 bits or two of 4; with 0, it has a whole scale and offset

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths of the bit planes that the codes are stored in, from the lowest."""
        return tuple(width for width in (32, 16, 8, 4, 2, 1) if self.code_bits & width)

    @property
    def bits_per_weight(self) -> float:
        """Of quantised weights."""
        return self.code_bits + (8 / self.group + 64 / STEPPED_BLOCK if self.step_bits else 32 / self.group)


def gpu_format(format: WeightFormat) -> GpuFormat:
    if format.rotated:  # these kernels rotate no inputs, so such weights are rotated back and rounded again
        return GpuFormat(8, 8, 32)
    group = math.gcd(format.group, MAX_GROUP)
    field_bits = 4 if format.bits <= 4 and group >= 32 else 8  # a chunk of 16 bytes lies within one group
    return GpuFormat(field_bits, format.bits, group, _step_bits(format))


def _step_bits(format: WeightFormat) -> int:
    if format.block != STEPPED_BLOCK or not format.has_scale_steps or format.has_float_steps:
        return 0
    if not format.has_offsets:
        return 8
    return 4 if format.has_offset_steps and format.steps == range(16) else 0
