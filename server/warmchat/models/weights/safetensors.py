"""Reads a folder of safetensors files that hold floats. The readers of quantised safetensors extend this one."""

from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from warmchat.errors import StartupError, first_line
from warmchat.models.files import folder as files
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.reader import Reader, TensorFiles


class SafetensorsReader(Reader):
    """A key is the name that a tensor is stored under."""

    def __init__(self, config: ModelConfig, folder: Path, quantisation: str | None = None) -> None:
        super().__init__(config, quantisation)
        self._folder = folder

    @cached_property
    def tensor_files(self) -> TensorFiles:
        plain = {key: name for key in self._paths if (name := self._plain_name(key))}
        return {name: (self._paths[key], key) for key in plain if (name := self.config.text_name(plain[key]))}

    @property
    def stored_bytes(self) -> int:
        paths = files.weight_files(self._folder)
        return sum(path.stat().st_size for path in paths) if all(map(Path.exists, paths)) else self._estimate_bytes()

    def read(self, name: str) -> torch.Tensor:
        path, key = self.tensor_files[name]
        tensor = read_tensor(path, key)
        return self._widen(key, tensor) if _is_fp8(tensor) else tensor

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        if name in self.tensor_files:
            path, key = self.tensor_files[name]
            with _open(path) as tensors:
                table: torch.Tensor = tensors.get_slice(key)[rows]
            if not _is_fp8(table):
                return table.float()
        return super().table_rows(name, rows)

    @cached_property
    def _paths(self) -> dict[str, Path]:
        return _paths_by_key(self._folder)

    def _read_key(self, key: str) -> torch.Tensor:
        return read_tensor(self._paths[key], key)

    def _plain_name(self, key: str) -> str | None:
        """What a float checkpoint calls this tensor, or None if it is only a part of another, such as its scales."""
        return key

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
