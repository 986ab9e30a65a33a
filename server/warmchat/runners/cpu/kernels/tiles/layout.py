"""Where weights and activations lie, in bytes, for the packer and the generated code alike.

A packed matrix is a series of panels, and a panel is a series of blocks. A block holds, for all the panel's outputs:

    scales [output], offsets [output], scale steps [group, output], offset steps [group, output], codes

Codes lie as [four inputs, output, input among those four], as a dot-product instruction reads them. Codes and steps of
under 8 bits are cut into bit planes, RUN_VECTORS vectors at a time. Float weights lie as [input, output].

A row's activations for one block are a record: the int8 values, their float32 scale, and a 32-bit sum for each group.
For float weights it is float32 values alone. Records lie as [tile, block, row of the tile].
Where `BlockLayout.is_wide`, the values are held as int16, and each four lie in the order 0, 2, 1, 3.
"""

from dataclasses import dataclass
from typing import NamedTuple

from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.runners.cpu.kernels.tiles.instruction_sets import InstructionSet

RUN_VECTORS = 8
RUN_INPUTS = 16  # whose codes fill RUN_VECTORS vectors


class Field(NamedTuple):
    """Where some bits of one vector's bytes are kept."""

    vector: int  # among the run's stored vectors
    shift: int  # within each stored byte
    width: int
    position: int  # within each of the vector's own bytes


def bit_fields(bits: int, vector: int) -> list[Field]:
    """A plane that is `width` bits wide takes `width` stored vectors. Five bits are planes of 4 and 1."""
    fields, position = [], 0
    for width in (8, 4, 2, 1):
        if bits & width:
            stored, shift = divmod(vector * width, 8)
            fields.append(Field(position + stored, shift, width, position))
            position += width
    return fields


@dataclass(frozen=True, slots=True)
class BlockLayout:
    format: WeightFormat
    instructions: InstructionSet

    @property
    def panel(self) -> int:
        return self.instructions.panel

    @property
    def has_full_bytes(self) -> bool:
        """Whether a weight can be any byte."""
        return self.format.bits == 8 or bool(self.format.levels)

    @property
    def is_wide(self) -> bool:
        """Whether to multiply in 16 bits, as vpmaddubsw would saturate on such weights."""
        return self.has_full_bytes and self.instructions.dot == "vpmaddubsw"

    @property
    def activation_bytes(self) -> int:
        return 2 if self.is_wide else 1

    @property
    def offsets_start(self) -> int:
        return 2 * self.panel

    @property
    def steps_start(self) -> int:
        return self.offsets_start + 2 * self.panel * self.format.has_offsets

    @property
    def step_count(self) -> int:
        return (self.format.has_scale_steps + self.format.has_offset_steps) * self.format.groups * self.panel

    @property
    def codes_start(self) -> int:
        return self.steps_start + self.step_count * self.format.step_bits // 8

    @property
    def block_bytes(self) -> int:
        values = self.panel * self.format.block * self.format.bits // 8
        return values if self.format.float_type else self.codes_start + values

    @property
    def record_scale_start(self) -> int:
        return self.format.block * self.activation_bytes

    @property
    def record_sums_start(self) -> int:
        return self.record_scale_start + 4

    @property
    def record_bytes(self) -> int:
        return 4 * self.format.block if self.format.float_type else self.record_sums_start + 4 * self.format.groups
