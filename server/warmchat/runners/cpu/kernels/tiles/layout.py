"""Where weights and activations lie, in bytes, for the packer and the generated code alike.

A packed matrix is a series of panels, and a panel is a series of blocks. A block holds, for all the panel's outputs:

    scales [output], offsets [output], scale steps [group, output], offset steps [group, output], codes

Codes lie as [four inputs, output, input among those four], as a dot-product instruction reads them. Codes and steps of
under 8 bits are cut into bit planes, and codes from a grid are stored as its indices; see `planes.py`.
Float weights lie as [input, output].

A row's activations for one block are a record: the int8 values, their float32 scale, and a 32-bit sum for each group.
For float weights it is float32 values alone. Records lie as [tile, block, row of the tile].
Where `BlockLayout.is_wide`, the values are held as int16, and each four lie in the order 0, 2, 1, 3.
Where `BlockLayout.sums_whole_blocks`, a 32-bit sum for the block is followed by a 16-bit one for each group.
"""

from dataclasses import dataclass

from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.runners.cpu.kernels.tiles.instruction_sets import InstructionSet
from warmchat.runners.cpu.kernels.tiles.planes import RUN_INPUTS, RUN_VECTORS, run_vectors


@dataclass(frozen=True, slots=True)
class BlockLayout:
    format: WeightFormat
    instructions: InstructionSet

    @property
    def panel(self) -> int:
        return self.instructions.panel

    @property
    def vector_bytes(self) -> int:
        return 4 * self.instructions.lanes

    @property
    def sums_whole_blocks(self) -> bool:
        """Whether the steps are applied to integers, which needs a code times its step to fit in a byte.

        This depends on the format alone, as it decides how the result is rounded.
        """
        format, (lowest, highest) = self.format, self._stepped_range
        has_steps = format.has_scale_steps and format.has_offsets == format.has_offset_steps
        return has_steps and not format.levels and highest - lowest <= 255

    @property
    def steps_weights(self) -> bool:
        """Whether it is the weights that are multiplied by their steps. After vpmaddubsw, its sums are, at no cost."""
        return self.sums_whole_blocks and self.instructions.dot != "vpmaddubsw"

    @property
    def _stepped_range(self) -> tuple[int, int]:
        format = self.format
        levels, steps = (-format.zero, format.highest_level - format.zero), (format.steps[0], format.steps[-1])
        products = [level * step for level in levels for step in steps]
        return min(products), max(products)

    @property
    def zero(self) -> int:
        """The unsigned byte that stands for a weight of 0."""
        return -self._stepped_range[0] if self.steps_weights else self.format.zero

    @property
    def highest_byte(self) -> int:
        return self.zero + self._stepped_range[1] if self.steps_weights else self.format.highest_level

    @property
    def has_full_bytes(self) -> bool:
        return not self.format.float_type and self.highest_byte > 127

    @property
    def is_signed(self) -> bool:
        """Whether 128 is subtracted from each byte first, as only x86 multiplies unsigned bytes by signed ones."""
        return self.has_full_bytes and self.instructions.dot in ("sdot", "portable")

    @property
    def excess(self) -> int:
        """By how much each multiplied byte exceeds its weight. The sum of the activations makes up for that."""
        return self.zero - 128 * self.is_signed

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
        values = int(self.panel * self.format.block * self.format.code_bits_per_weight) // 8
        return values if self.format.float_type else self.codes_start + values

    @property
    def expanded_bytes(self) -> int:
        """Of a block's codes after they are looked up in a grid or multiplied by their steps; 0 if neither."""
        vectors = run_vectors(self.format) if self.format.grid else RUN_VECTORS * self.steps_weights
        return self.format.block // RUN_INPUTS * vectors * self.vector_bytes

    @property
    def least_ahead(self) -> int:
        """Bytes between the weights in use and those being fetched. Q2_K and Q3_K decode a fifth faster with more."""
        return 12288 if self.sums_whole_blocks else 6144

    @property
    def record_scale_start(self) -> int:
        return self.format.block * self.activation_bytes

    @property
    def record_sums_start(self) -> int:
        return self.record_scale_start + 4

    @property
    def record_bytes(self) -> int:
        return 4 * self.format.block if self.format.float_type else self.record_sums_start + 4 * self.format.groups
