"""Quantises a model's tensors and writes them in the order in which the fused kernels read them."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from warmchat.errors import Unsuitable
from warmchat.models.progress import Progress
from warmchat.models.spec import ModelSpec
from warmchat.runners.cpu.kernels.layout import Floats, interleave, pack_matrix
from warmchat.runners.cpu.program import Part, Program, build_program, padded

FILES = ("operations.npy", "weights.bin", "vectors.npy", "embeddings.npy", "expected.npy")
OPERATIONS, WEIGHTS, VECTORS, EMBEDDINGS, EXPECTED = FILES
SLICE = 4096  # outputs quantised at a time, which bounds the memory used


class WeightSource(Protocol):
    """A `Checkpoint` or a `Miniature`."""

    @property
    def tensor_files(self) -> Mapping[str, object]: ...

    def tensor(self, name: str) -> torch.Tensor: ...


def _read(source: WeightSource, part: Part) -> Floats:
    tensors = [source.tensor(name).numpy() for name in part.names]
    if sum(map(len, tensors)) != part.shape[0] or any(tensor.shape[1:] != part.shape[1:] for tensor in tensors):
        raise Unsuitable(f"the checkpoint's {part.names[0]} does not have the shape that its config gives")
    joined = np.concatenate(tensors) if len(tensors) > 1 else tensors[0]
    return interleave(joined) if part.is_gate_and_up else joined


def _write_weights(source: WeightSource, program: Program, path: Path, progress: Progress) -> None:
    with path.open("wb") as file:
        for part in program.matrices:
            progress("Packing weights", file.tell(), program.weight_bytes)
            matrix = _read(source, part)
            for first in range(0, len(matrix), SLICE):
                file.write(pack_matrix(matrix[first : first + SLICE]).data)


def write_packed(
    source: WeightSource,
    spec: ModelSpec,
    expected_logits: Callable[[], Floats],
    folder: Path,
    progress: Progress,
) -> None:
    """Write FILES. The logits for the start-up check are kept too, so that later starts need not run transformers."""
    program = build_program(spec, source.tensor_files)
    np.save(folder / OPERATIONS, program.table())
    _write_weights(source, program, folder / WEIGHTS, progress)
    vectors = [_read(source, part) + np.float32(part.offset) for part in program.vectors]
    np.save(folder / VECTORS, np.concatenate([np.pad(each, (0, padded(len(each)) - len(each))) for each in vectors]))
    table = Part((f"{spec.embeddings}.weight",), (spec.vocabulary, spec.hidden))
    np.save(folder / EMBEDDINGS, torch.from_numpy(_read(source, table)).half().numpy())
    progress("Checking weights", 0, 0)
    np.save(folder / EXPECTED, expected_logits())
