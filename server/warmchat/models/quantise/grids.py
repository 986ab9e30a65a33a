"""The grids of ggml's IQ1, IQ2 and IQ3 types, which are read from the `gguf` package.

Such a type allows only a few hundred combinations of 4 or 8 neighbouring weights, and stores the index of one.
A weight's code has its magnitude, which the grid gives, and above that one more bit, which is stored beside the index.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Grid:
    magnitudes: tuple[int, ...]  # in rising order
    entries: NDArray[np.uint8]  # [index, weight], each a place in `magnitudes`
    shares_top_bit: bool  # an entry's weights have one top bit between them, as in IQ1; otherwise each has its sign

    @property
    def width(self) -> int:
        """The weights in an entry."""
        return int(self.entries.shape[1])

    @property
    def index_bits(self) -> int:
        """With the top bit of the codes, if they share it."""
        return (len(self.entries) - 1).bit_length() + self.shares_top_bit

    @property
    def bits_per_weight(self) -> float:
        return self.index_bits / self.width + (not self.shares_top_bit)


@cache
def load_grid(ggml_type: str) -> Grid:
    from gguf import quants  # imported late, as the GPU kernels and their tests run without this package

    kind = getattr(quants, ggml_type)
    kind.init_grid()
    entries = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    return Grid(tuple(kind.grid_map), entries, shares_top_bit=hasattr(kind, "delta"))
