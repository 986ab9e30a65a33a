"""A GGUF model's metadata and tensors under llama.cpp's names, whether it is one file or a split set."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from numpy.typing import NDArray

from warmchat.errors import StartupError, first_line
from warmchat.models.weights.gguf.header import TensorEntry, read_header


@dataclass(frozen=True)
class GgufFile:
    paths: tuple[Path, ...]
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    read_keys: set[str] = field(default_factory=set, compare=False)  # every key that `get` was asked for
    has_vision_tower: bool = False  # as Ollama's files may; it is left out of `tensors`

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    @property
    def own_keys(self) -> list[str]:
        """The keys that `get` has a value for."""
        prefix = f"{self.architecture}."
        return [key.removeprefix(prefix) for key in self.metadata if key.startswith(prefix)]

    def get(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own values, such as `block_count`. An array of numbers comes as a list."""
        self.read_keys.add(key)
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        return value.tolist() if isinstance(value, np.ndarray) else value

    def require(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ValueError(f"its metadata lacks {self.architecture}.{key}")
        return value

    def with_keys(self, keys: dict[str, Any]) -> "GgufFile":
        """A view with these values of the architecture's own. What is read from it counts as read from this file."""
        return replace(self, metadata=self.metadata | {f"{self.architecture}.{key}": keys[key] for key in keys})

    def without(self, tensor: str) -> "GgufFile":
        """Likewise, a view that lacks a tensor."""
        return replace(self, tensors={name: entry for name, entry in self.tensors.items() if name != tensor})

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.tensors:
            raise ValueError(f"it lacks the tensor {name}")
        return self.tensors[name].shape

    def read_bytes(self, name: str, rows: slice = slice(None)) -> NDArray[np.uint8]:
        """A tensor as it is stored, with the bytes of each row on the last axis. The file is not mapped."""
        entry = self.tensors[name]
        shape, start, size = entry.shape, entry.start, entry.size
        if rows != slice(None):
            wanted, row_bytes = range(shape[0])[rows], size // shape[0]
            shape, start, size = (len(wanted), *shape[1:]), start + wanted.start * row_bytes, len(wanted) * row_bytes
        try:
            content = np.fromfile(entry.path, np.uint8, size, offset=start)
        except OSError as error:
            raise StartupError(f"cannot read {entry.path}: {error.strerror}") from error
        if len(content) < size:
            raise StartupError(f"cannot read {entry.path}: it was truncated while it was being read")
        if entry.has_paired_codes:
            _unpair_codes(content)
        return content.reshape(*shape[:-1], -1)

    def read_floats(self, name: str) -> NDArray[np.float32]:
        return dequantize(self.read_bytes(name), self.tensors[name].type)


def _unpair_codes(content: NDArray[np.uint8]) -> None:
    """Reorder MXFP4 blocks in place. ggml's byte `i` holds codes `i` and `i + 16`, and not `2i` and `2i + 1`."""
    blocks = content.reshape(-1, GGML_QUANT_SIZES[GGMLQuantizationType.MXFP4][1])  # a scale, and 16 bytes of codes
    first, second = blocks[:, 1:9].copy(), blocks[:, 9:].copy()
    blocks[:, 1::2] = first & 0x0F | second << 4
    blocks[:, 2::2] = first >> 4 | second & 0xF0


def open_gguf(paths: Sequence[Path]) -> GgufFile:
    """`paths` are all the parts, in order. Only the first has the model's metadata."""
    headers = [read_header(path) for path in paths]
    metadata, first = headers[0].metadata, paths[0]
    tensors = {entry.name: entry for header in headers for entry in header.tensors}
    if (parts := metadata.get("split.count") or 1) != len(paths):
        raise StartupError(
            f"cannot read {first}: its metadata counts {parts!r:.20} parts and its name {len(paths)}: "
            "the parts of a split model must keep names that end like -00001-of-00002.gguf"
        )
    if metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise StartupError(f"cannot read {first}: its other parts belong to a different split of the model")
    if "general.architecture" not in metadata:
        raise StartupError(f"cannot read {first}: its metadata lacks general.architecture")
    return GgufFile(tuple(paths), metadata, tensors)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report any failure as the reason why `what` cannot be loaded."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # metadata can have any type, and each family validates its fields in its own way
        # A library's message may quote the file, whose control characters must not reach a terminal.
        cause = "".join(each if each.isprintable() else repr(each)[1:-1] for each in first_line(error))
        raise StartupError(f"cannot load {what}: {cause}") from error
