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
Where `BlockLayout.centres_shorts`, a group's sum is two of 16 bits, for the first and the last two of each four inputs.
Where `BlockLayout.multiplies_pairs`, a second 32-bit term for each group follows the sums; see `pairs.py`.
"""

from dataclasses import dataclass

from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.runners.cpu.kernels.tiles.instruction_sets import InstructionSet

LARGEST_ACTIVATION = 127
LARGEST_SHORT = 2**15 - 1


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
        """Whether the steps are applied to integers. This depends on the format alone, as it decides the rounding."""
        format = self.format
        has_steps = format.has_scale_steps and format.has_offsets == format.has_offset_steps
        return has_steps and not format.levels and (self.has_narrow_steps or format.has_offsets)

    @property
    def has_narrow_steps(self) -> bool:
        """Whether a code times its step fits in a byte."""
        lowest, highest = self._stepped_range
        return highest - lowest <= 255

    @property
    def steps_weights(self) -> bool:
        """Whether it is the weights that are multiplied by their steps. After vpmaddubsw, its sums are, at no cost."""
        return self.sums_whole_blocks and self.has_narrow_steps and self.instructions.dot != "vpmaddubsw"

    @property
    def steps_sums(self) -> bool:
        """Whether each group has a 32-bit sum of its own, which is then multiplied by its step."""
        return self.sums_whole_blocks and not self.has_narrow_steps and self.instructions.dot != "vpmaddubsw"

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
    def multiplies_pairs(self) -> bool:
        """Whether a band uses Winograd's inner product."""
        return self.is_wide and self.instructions.lanes == 8

    @property
    def sums_shorts(self) -> bool:
        """Whether products are summed in 16 bits while they fit, as each widening takes a multiplier's turn."""
        return self.instructions.dot == "vpmaddubsw" and not self.is_wide

    @property
    def centres_shorts(self) -> bool:
        """Whether a whole group is summed in 16 bits, starting from minus the zero times the activations' sum.

        Such a sum may wrap around on its way, but it ends as that of the signed weights, which fits.
        """
        format = self.format
        largest = format.group // 2 * max(format.zero, format.highest_level - format.zero) * LARGEST_ACTIVATION
        return self.sums_shorts and not self.sums_whole_blocks and format.zero > 0 and largest <= LARGEST_SHORT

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
    def least_ahead(self) -> int:
        """Bytes between the weights in use and those being fetched. Q2_K and Q3_K decode a fifth faster with more."""
        return 12288 if self.sums_whole_blocks and self.has_narrow_steps else 6144

    @property
    def record_scale_start(self) -> int:
        return self.format.block * self.activation_bytes

    @property
    def record_sums_start(self) -> int:
        return self.record_scale_start + 4

    @property
    def record_bytes(self) -> int:
        terms = self.format.groups * (1 + self.multiplies_pairs)
        return 4 * self.format.block if self.format.float_type else self.record_sums_start + 4 * terms
