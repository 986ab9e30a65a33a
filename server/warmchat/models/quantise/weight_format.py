"""How a matrix's weights are stored. `quantised.py` has the formula that these fields belong to."""

from dataclasses import dataclass

ROTATION = 64  # inputs that a Hadamard rotation mixes


@dataclass(frozen=True, slots=True)
class WeightFormat:
    """The CPU kernels quantise their activations to int8 with one scale for each block."""

    bits: int  # of a code: 4, 5, 6 or 8
    group: int  # a multiple of 16
    block: int  # a multiple of `group`
    zero: int = 0  # a format has either this or offsets; it is 128 for 8-bit codes and for `levels`
    levels: tuple[int, ...] = ()  # what each of the 16 codes stands for, from 0 to 255; by default, the code itself
    has_scale_steps: bool = False
    has_offsets: bool = False
    has_offset_steps: bool = False
    step_bits: int = 8  # 8 for signed steps, or 6 for steps from 0 to 63
    rotated: bool = False  # the weights were rotated before quantising, so the activations must be rotated too
    float_type: str | None = None  # torch's name for the type of weights that are not quantised; see `float_format`

    def __post_init__(self) -> None:
        if (self.bits == 8 or self.levels) and (self.zero != 128 or self.has_offsets):
            raise ValueError("levels that fill a byte must have a zero of 128, which Arm's signed product relies on")

    @property
    def groups(self) -> int:
        """In one block."""
        return self.block // self.group

    @property
    def bits_per_weight(self) -> float:
        steps = (self.has_scale_steps + self.has_offset_steps) * self.step_bits
        return self.bits + steps / self.group + 16 * (1 + self.has_offsets) / self.block


def float_format(float_type: str) -> WeightFormat:
    """The kernels multiply such weights by float32 activations."""
    return WeightFormat(bits=32 if float_type == "float32" else 16, group=64, block=64, float_type=float_type)


# What `--precision int8` makes. Rotating spreads an outlier over its block, which keeps int8 activations accurate.
INT8 = WeightFormat(bits=8, group=ROTATION, block=ROTATION, zero=128, rotated=True)
