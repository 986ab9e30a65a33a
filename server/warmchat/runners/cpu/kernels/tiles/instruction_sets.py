"""The instruction sets that the matmul is written for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class InstructionSet:
    name: str
    needs: tuple[str, ...]  # CPU features, as LLVM names them
    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "portable"]  # what multiplies bytes
    lanes: int  # 32-bit values in a vector
    rows: int  # of a tile: as many as leave its integer sums in registers
    streams: int = 1  # panels that a tile may read at once; Zen 2 reads four places in memory half as fast again as one

    @property
    def panel(self) -> int:
        """The outputs of a tile, which take two vectors."""
        return 2 * self.lanes


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# The fastest first.
INSTRUCTION_SETS = (
    InstructionSet("AVX-512 VNNI", (*_AVX512, "avx512vnni"), "vpdpbusd", lanes=16, rows=8),
    InstructionSet("AVX-512", _AVX512, "vpmaddubsw", lanes=16, rows=8),
    InstructionSet("AVX-VNNI", (*_AVX2, "avxvnni"), "vpdpbusd", lanes=8, rows=4),
    InstructionSet("AVX2", _AVX2, "vpmaddubsw", lanes=8, rows=4, streams=4),
    InstructionSet("Arm sdot", ("neon", "dotprod"), "sdot", lanes=8, rows=4),
    InstructionSet("portable", (), "portable", lanes=8, rows=4),
)


def best_instruction_set(features: frozenset[str]) -> InstructionSet:
    return next(each for each in INSTRUCTION_SETS if features.issuperset(each.needs))
