"""How a matrix's weights are stored. `quantised.py` has the formula that these fields belong to."""

from dataclasses import dataclass

from warmchat.models.quantise.grids import load_grid

ROTATION = 64  # inputs that a Hadamard rotation mixes


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """The CPU kernels quantise their activations to int8 with one scale for each block."""

    bits: int  # of a code: 2, 3, 4, 5, 6 or 8
    group: int  # a multiple of 16
    block: int  # a multiple of `group`
    zero: int = 0  # a format has either this or offsets; it is 128 if a level is above 127
    levels: tuple[
        int, ...
    ] = ()  # what each code of up to 4 bits stands for, from 0 to 255; by default, the code itself
    has_scale_steps: bool = False
    has_offsets: bool = False
    has_offset_steps: bool = False
    step_bits: int = 8  # steps of 8 bits are signed; see `steps` for those of 4 and 6
    lowest_step: int = 0
    step_stride: int = 1
    has_float_steps: bool = False  # a step is the bits of a positive FP8 (E4M3) number, and counts as 1/256 of it
    unit: float = 1.0  # a power of two that multiplies every weight, as it would underflow in a float16 scale
    grid: str | None = None  # the ggml type whose grid all the codes come from; see `grids.py`
    rotated: bool = False  # the weights were rotated before quantising, so the activations must be rotated too
    float_type: str | None = None  # torch's name for the type of weights that are not quantised; see `float_format`

    def __post_init__(self) -> None:
        if not self.float_type and self.highest_level > 127 and (self.zero != 128 or self.has_offsets):
            raise ValueError("levels that fill a byte must have a zero of 128, which Arm's signed product relies on")

    @property
    def groups(self) -> int:
        """In one block."""
        return self.block // self.group

    @property
    def highest_level(self) -> int:
        return max(self.levels, default=(1 << self.bits) - 1)

    @property
    def steps(self) -> range:
        """The values that a step can have."""
        if self.step_bits == 8:
            return range(-128, 128)
        return range(self.lowest_step, self.lowest_step + (self.step_stride << self.step_bits), self.step_stride)

    @property
    def code_bits_per_weight(self) -> float:
        return load_grid(self.grid).bits_per_weight if self.grid else self.bits

    @property
    def bits_per_weight(self) -> float:
        steps = (self.has_scale_steps + self.has_offset_steps) * self.step_bits
        return self.code_bits_per_weight + steps / self.group + 16 * (1 + self.has_offsets) / self.block


def float_format(float_type: str) -> WeightFormat:
    """The kernels multiply such weights by float32 activations."""
    return WeightFormat(bits=32 if float_type == "float32" else 16, group=64, block=64, float_type=float_type)


# What `--precision int8` makes. Rotating spreads an outlier over its block, which keeps int8 activations accurate.
INT8 = WeightFormat(bits=8, group=ROTATION, block=ROTATION, zero=128, rotated=True)
