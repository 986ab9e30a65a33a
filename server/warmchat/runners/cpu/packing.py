"""Writes a model's tensors in the order in which the fused kernels read them."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from warmchat.errors import Unsuitable
from warmchat.models.progress import Progress
from warmchat.models.quantise.int8 import quantise_int8
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.reference.forward import ReadTensor
from warmchat.models.spec.feed_forward import LAYER_INPUT_TABLE
from warmchat.models.spec.projections import Projected, Source, module_of
from warmchat.runners.cpu.emitter import PackedMatrix
from warmchat.runners.cpu.kernels.layout import HUGE_PAGE, Floats, Ints
from warmchat.runners.cpu.kernels.operations import ABSENT
from warmchat.runners.cpu.kernels.target import PANEL, padded
from warmchat.runners.cpu.packed_model import (
    EMBEDDINGS,
    EXPECTED,
    FORMATS,
    INPUT_ORDERS,
    LAYER_INPUTS,
    OPERATIONS,
    VECTORS,
    WEIGHTS,
)
from warmchat.runners.cpu.panels import Matrix, format_of, pack_matrix, rows_of
from warmchat.runners.cpu.program import build_operations
from warmchat.runners.cpu.quantising import Weights

TABLE_ROWS = 16384  # of an embedding table, converted at a time
PADDING = 4096
SLICE = 1024  # outputs packed at a time, which bounds the memory used


def write_packed(
    weights: Weights, expected_logits: Callable[[ReadTensor], Floats], folder: Path, progress: Progress
) -> None:
    """Write FILES. The logits for the start-up check are kept too, so that later starts need not run transformers."""
    spec = weights.spec
    with (
        weights.open(folder, progress) as (read_matrix, read_reference),
        (folder / WEIGHTS).open("wb", buffering=HUGE_PAGE) as file,
    ):
        packer = _Packer(weights, read_matrix, file, progress)
        np.save(folder / OPERATIONS, build_operations(spec, packer))
        file.write(bytes(PADDING))  # the file is mapped, and a vector may be loaded from its last bytes
        (folder / FORMATS).write_text(json.dumps([asdict(each) for each in packer.formats]))
        np.save(folder / INPUT_ORDERS, np.concatenate([np.zeros(0, np.int64), *packer.input_orders]))
        np.save(folder / VECTORS, np.concatenate(packer.vectors))
        _write_table(weights, spec.embeddings, 0 if spec.draft_head else spec.hidden, folder / EMBEDDINGS)
        layer_inputs = len(spec.layers) * spec.layer_inputs.width if spec.layer_inputs else 0
        _write_table(weights, LAYER_INPUT_TABLE, layer_inputs, folder / LAYER_INPUTS)
        progress("Checking weights", 0, 0)
        np.save(folder / EXPECTED, expected_logits(read_reference))


def _write_table(weights: Weights, module: str, width: int, path: Path) -> None:
    """A NumPy file of float16 [token, width], which is empty if the width is 0."""
    name, vocabulary = f"{module}.weight", weights.spec.vocabulary
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f2", "fortran_order": False, "shape": (vocabulary, width)}
        )
        for first in range(0, vocabulary if width else 0, TABLE_ROWS):
            end = min(first + TABLE_ROWS, vocabulary)
            rows = weights.source.table_rows(name, slice(first, end))
            _check_shapes([name], [rows], (end - first, width))
            file.write(rows.half().numpy().tobytes())


def _write_by_huge_pages(file: BinaryIO, data: memoryview) -> None:
    """Fill the file's buffer exactly. Linux caches each such write as a huge page, which a mapping reads faster."""
    while data:
        room = HUGE_PAGE - file.tell() % HUGE_PAGE
        file.write(data[:room])
        data = data[room:]


def _check_shapes(names: Sequence[str], tensors: Sequence[Matrix], joined: tuple[int, ...]) -> None:
    if any(each.shape[1:] != joined[1:] for each in tensors) or sum(each.shape[0] for each in tensors) != joined[0]:
        raise _wrong_shape(names[0])


def _wrong_shape(name: str) -> Unsuitable:
    return Unsuitable(f"the checkpoint's {name} does not have the shape that its config gives")


class _Packer:
    """See `emitter.Packer`."""

    def __init__(
        self, weights: Weights, read_matrix: Callable[[str], Matrix], file: BinaryIO, progress: Progress
    ) -> None:
        self._source, self._read_matrix, self._file, self._progress = weights.source, read_matrix, file, progress
        self._values_done, self._values = 0, weights.spec.matrix_values
        self.formats: list[WeightFormat] = []
        self.input_orders: list[Ints] = []
        self.vectors: list[Floats] = []

    def has(self, name: str) -> bool:
        return name in self._source.tensor_files

    def read_vector(self, names: Sequence[str], length: int | None) -> torch.Tensor:
        values = torch.cat([self._source.tensor(name).flatten() for name in names])
        if length not in (None, len(values)):
            raise _wrong_shape(names[0])
        return values

    def add_vector(self, values: torch.Tensor) -> int:
        start = sum(map(len, self.vectors))
        self.vectors.append(np.pad(values.numpy(), (0, -len(values) % PANEL)))
        return start

    def add_matrices(self, prefix: str, parts: Sequence[Projected], inputs: int, cut: int) -> Iterator[PackedMatrix]:
        matrices: list[Matrix] = []
        read: dict[str, Matrix] = {}  # several sources may be rows of one matrix
        for part in parts:
            own = [self._read_source(prefix, source, read, is_exact=part.is_exact) for source in part.sources]
            name = f"{prefix}{module_of(part.sources[0])}.weight"
            _check_shapes([name], own, (part.outputs, inputs))
            if any(each.shape[0] % PANEL for each in own[:-1]):
                raise _wrong_shape(name)
            matrices += own
        if cut and len(matrices) == 1:
            matrices = [rows_of(matrices[0], slice(cut)), rows_of(matrices[0], slice(cut, None))]
        joined, *others = map(self._write, matrices)
        for other in others:
            if not cut and (other.format, other.input_order) == (joined.format, joined.input_order):
                joined = joined._replace(outputs=joined.outputs + other.outputs)
            else:
                yield joined
                joined = other
        yield joined

    def add_experts(self, name: str, shape: tuple[int, int, int], *, is_gated: bool) -> PackedMatrix:
        experts, outputs, inputs = shape
        matrix = self._read_matrix(name)
        _check_shapes([name], [matrix], (experts * outputs, inputs))
        order = np.arange(experts * outputs).reshape(experts, 2 if is_gated else 1, -1, PANEL).swapaxes(1, 2)
        return self._write(matrix, order.ravel())

    def add_floats(self, matrix: torch.Tensor) -> PackedMatrix:
        is_quantised = any(not each.float_type for each in self.formats)
        return self._write(quantise_int8(matrix) if is_quantised else matrix)

    def _read_source(self, prefix: str, source: Source, read: dict[str, Matrix], *, is_exact: bool) -> Matrix:
        name = f"{prefix}{module_of(source)}.weight"
        if name not in read:
            read[name] = self._source.stored(name) if is_exact else self._read_matrix(name)
        matrix = read[name]
        return matrix if isinstance(source, str) else rows_of(matrix, np.array(source.indices(matrix.shape[0]), int))

    def _write(self, matrix: Matrix, output_order: Ints | None = None) -> PackedMatrix:
        if isinstance(matrix, torch.Tensor) and matrix.dtype == torch.float32 and (matrix.bfloat16() == matrix).all():
            matrix = matrix.bfloat16()  # GGUF widens routers and other small matrices, which only slows their reading
        format, start, (outputs, inputs) = format_of(matrix), self._file.tell(), matrix.shape
        if format not in self.formats:
            self.formats.append(format)
        for first in range(0, outputs, SLICE):
            rows = slice(first, first + SLICE) if output_order is None else output_order[first : first + SLICE]
            _write_by_huge_pages(self._file, pack_matrix(rows_of(matrix, rows), PANEL).data.cast("B"))
        self._values_done += outputs * inputs
        self._progress("Packing weights", self._values_done, self._values)
        return PackedMatrix(start, padded(outputs), self.formats.index(format), self._add_input_order(matrix))

    def _add_input_order(self, matrix: Matrix) -> int:
        """Matrices that have the same input usually have the same order, and then share it."""
        if not isinstance(matrix, QuantisedMatrix) or matrix.input_order is None:
            return ABSENT
        if not self.input_orders or not np.array_equal(self.input_orders[-1], matrix.input_order):
            self.input_orders.append(matrix.input_order)
        return sum(map(len, self.input_orders[:-1]))
