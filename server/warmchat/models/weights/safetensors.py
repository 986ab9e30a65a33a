"""Reads a folder of safetensors files that hold floats. The readers of quantised safetensors extend this one."""

import itertools
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open

from warmchat.errors import StartupError, first_line
from warmchat.models.files import folder as files
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.disk_table import DiskTable, LookUpRows
from warmchat.models.weights.experts import in_shape
from warmchat.models.weights.reader import GPU_GROWTH, Reader, TensorFiles
from warmchat.models.weights.safetensors_table import TYPE_BYTES, table_layout


class SafetensorsReader(Reader):
    """A key is the name that a tensor is stored under."""

    _gpu_growth_of_floats = GPU_GROWTH  # in `gpu_bytes`

    def __init__(self, config: ModelConfig, folder: Path, quantisation: str | None = None) -> None:
        super().__init__(config, quantisation)
        self._folder = folder

    @cached_property
    def tensor_files(self) -> TensorFiles:
        plain = {key: name for key in self._paths if (name := self._plain_name(key))}
        return {name: (self._paths[key], key) for key in plain if (name := self.config.text_name(plain[key]))}

    @property
    def stored_bytes(self) -> int:
        if not self._is_downloaded:
            return self._estimate_bytes()
        return sum(path.stat().st_size for path in files.weight_files(self._folder))

    def table_bytes(self, name: str, *, on_gpu: bool = False) -> int:
        width = 2  # as in `_estimate_bytes`
        if self._is_downloaded:
            kind = self._types[self._pieces(name)[0][1]]
            width = TYPE_BYTES.get(kind, 0)
        return int(self.config.skeleton.size(name) * width * (self._gpu_growth_of_floats if on_gpu else 1))

    def read(self, name: str) -> torch.Tensor:
        path, key = self.tensor_files[name]
        tensor = read_tensor(path, key)
        tensor = self._widen(key, tensor) if _is_fp8(tensor) else tensor
        return in_shape(tensor, self.config.skeleton.shapes.get(name)) if tensor.ndim == 3 else tensor

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        if name in self.tensor_files:
            path, key = self.tensor_files[name]
            with _open(path) as tensors:
                table: torch.Tensor = tensors.get_slice(key)[rows]
            if not _is_fp8(table):
                return table.float()
        if self._shards(name):
            wanted = np.arange(*rows.indices(self.config.skeleton.shapes[name][0]))
            return torch.from_numpy(self.open_table(name)(wanted))
        return super().table_rows(name, rows)

    def open_table(self, name: str) -> LookUpRows:
        shards = self._pieces(name)
        if (kind := self._types[shards[0][1]]) not in TYPE_BYTES:
            raise StartupError(f"cannot load {self.config.name}: expected {name} in floats or FP8, got {kind}")
        scale_key = re.sub(r"(shard_\d+\.)?weight$", "weight_scale", shards[0][1])  # a table in FP8 has one
        scale = float(self._read_key(scale_key)) if scale_key in self._paths else 1.0
        return DiskTable(table_layout(shards, scale))

    @property
    def _is_downloaded(self) -> bool:
        return all(map(Path.exists, files.weight_files(self._folder)))

    def _pieces(self, name: str) -> list[tuple[Path, str]]:
        """The file and the key of a table, or of each of its shards."""
        if not (pieces := self._shards(name) or ([self.tensor_files[name]] if name in self.tensor_files else [])):
            raise StartupError(f"cannot load {self.config.name}: its weights lack {name}")
        return pieces

    def _shards(self, name: str) -> list[tuple[Path, str]]:
        """The pieces of a table that is too large for one file."""
        names = (f"{name.removesuffix('weight')}shard_{index}.weight" for index in itertools.count())
        return [self.tensor_files[each] for each in itertools.takewhile(self.tensor_files.__contains__, names)]

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return _paths_by_key(self._folder)

    @cached_property
    def _types(self) -> dict[str, str]:
        """Each key's type as safetensors names it, such as BF16."""
        types: dict[str, str] = {}
        for path in set(self._paths.values()):
            with _open(path) as tensors:
                types |= {key: tensors.get_slice(key).get_dtype() for key in tensors.keys()}  # noqa: SIM118
        return types

    def _read_key(self, key: str) -> torch.Tensor:
        return read_tensor(self._paths[key], key)

    def _plain_name(self, key: str) -> str | None:
        """What a float checkpoint calls this tensor, or None if it is only a part of another, such as its scales."""
        return key

    def _as_parameter(self, name: str, matrix: torch.Tensor) -> torch.Tensor:
        """A quantised matrix is always stored as [output, input]."""
        # GPT-2's checkpoints leave out the first part of each name.
        is_transposed = any(name in (each, each.partition(".")[2]) for each in self.config.skeleton.transposed)
        return matrix.T.contiguous() if is_transposed else matrix

    def _estimate_bytes(self) -> int:
        return 2 * self.config.skeleton.parameters

    def _widen(self, key: str, weights: torch.Tensor) -> torch.Tensor:
        raise StartupError(
            f"cannot load {self.config.name}: {key} is in FP8, but has no scales or no quantization_config"
        )


def read_tensor(path: Path, key: str) -> torch.Tensor:
    with _open(path) as tensors:
        tensor: torch.Tensor = tensors.get_tensor(key)
    return tensor


def known_keys(folder: Path) -> Collection[str]:
    """The stored tensors' names, as far as they are known: before a download, only an index lists them."""
    if (folder / files.WEIGHTS).exists():
        return _paths_by_key(folder)
    return files.weight_map(folder) if (folder / files.INDEX).exists() else ()


def _open(path: Path) -> Any:
    """Open a safetensors file without mapping it, as Linux refuses torch's kind of mapping if it exceeds memory."""
    return safe_open(path, "pt", backend="pread")


def _paths_by_key(folder: Path) -> dict[str, Path]:
    """Only the files' headers are read."""
    paths: dict[str, Path] = {}
    for path in files.weight_files(folder):
        try:
            with _open(path) as tensors:
                paths |= dict.fromkeys(tensors.keys(), path)
        except (OSError, SafetensorError) as error:
            cause = files.LFS_POINTER if files.is_lfs_pointer(path) else first_line(error)
            raise StartupError(f"cannot read the weights in {path}: {cause}") from error
    return paths


def _is_fp8(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1
