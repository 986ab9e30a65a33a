"""A quantised matrix that multiplies torch's tensors with the fused runner's kernels."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.runners.cpu.kernels.layout import BAND, MATMUL_ROOM, Ints
from warmchat.runners.cpu.kernels.linear import run_matmul
from warmchat.runners.cpu.kernels.operations import ABSENT, OPERATION
from warmchat.runners.cpu.kernels.target import CACHE_LINE, HOST, MATMUL_ROWS, PANEL, padded
from warmchat.runners.cpu.kernels.thread_pool import ThreadPool
from warmchat.runners.cpu.kernels.tiles.compiler import compile_formats
from warmchat.runners.cpu.packing import SLICE
from warmchat.runners.cpu.panels import Bytes, pack_matrix

OUTLIER_SHARE = 1 / 16  # of a row's largest input

Group = tuple[int, int]  # an expert, and how many consecutive rows of the input it multiplies


class Matmul:
    def __init__(self, matrix: QuantisedMatrix, experts: int, threads: ThreadPool) -> None:
        """`matrix` has its experts' outputs end to end. A plain matrix is one expert."""
        self._outputs, self._inputs, self._threads = matrix.shape[0] // experts, matrix.shape[1], threads
        self._formats = compile_formats([matrix.format], HOST)
        self._operations = np.zeros(1, OPERATION)
        self._operations["inputs"], self._operations["outputs"] = self._inputs, padded(self._outputs)
        self._operations["input_order"] = ABSENT if matrix.input_order is None else 0
        self._input_order = np.array(() if matrix.input_order is None else matrix.input_order, np.int64)
        blocks = self._inputs // matrix.format.block
        self._record_bytes = blocks * int(self._formats["record_bytes"][0])  # for one row of the input
        size = experts * padded(self._outputs) // PANEL * blocks * int(self._formats["block_bytes"][0])
        self._weights, start = _on_a_cache_line(size), 0
        for rows in self._slices(experts):
            panels = pack_matrix(matrix.rows(rows), PANEL)
            self._weights[start : start + len(panels)] = panels
            start += len(panels)

    def __call__(self, inputs: Tensor, groups: Iterable[Group] | None = None) -> Tensor:
        """Float32 [..., input] to [..., output]. Inputs that the matrix has only as padding may be left out."""
        if missing := self._inputs - inputs.shape[-1]:
            inputs = torch.nn.functional.pad(inputs, (0, missing))
        rows = np.ascontiguousarray(inputs.numpy(), np.float32).reshape(-1, self._inputs)
        bands, record_rows = _bands([(0, len(rows))] if groups is None else groups)
        out = np.empty((len(rows), padded(self._outputs)), np.float32)
        records = np.empty(record_rows * self._record_bytes, np.uint8)
        private = np.empty((self._threads.size, max(2 * self._inputs, MATMUL_ROOM)), np.float32)
        matrix = self._operations, self._formats, self._weights, self._input_order
        self._threads.run(run_matmul, *matrix, bands, rows, records, private, out)
        return torch.from_numpy(
            np.ascontiguousarray(out[:, : self._outputs]).reshape(*inputs.shape[:-1], self._outputs)
        )

    def with_outliers_apart(self, inputs: Tensor) -> Tensor:
        """The same product, for inputs of which a few are so large that rounding would lose the others."""
        sizes = inputs.abs()
        outliers = inputs * (sizes > sizes.amax(-1, keepdim=True) * OUTLIER_SHARE)
        return self(torch.stack([outliers, inputs - outliers])).sum(0)

    def _slices(self, experts: int) -> Iterator[slice]:
        """The rows to pack at a time. Each expert begins a panel."""
        for start in range(0, experts * self._outputs, self._outputs):
            for first in range(0, self._outputs, SLICE):
                yield slice(start + first, start + min(first + SLICE, self._outputs))


def _on_a_cache_line(size: int) -> Bytes:
    """`aligned_zeros` would round each of a model's hundreds of matrices up to a huge page."""
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size]


def _bands(groups: Iterable[Group]) -> tuple[Ints, int]:
    """The kernel's table of bands, and the rows of records that they take."""
    bands, row, record = [], 0, 0
    for expert, count in groups:
        for first in range(0, count, BAND):
            size = min(BAND, count - first)
            bands.append((expert, row, size, record))
            row, record = row + size, record + size + -size % MATMUL_ROWS
    return np.array(bands, np.int64).reshape(-1, 4), record
