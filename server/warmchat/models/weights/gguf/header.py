"""Parses the metadata and the tensor table at the start of one GGUF file.

`gguf.GGUFReader` makes several numpy objects for each token and merge, which takes seconds and hundreds of megabytes
on a large vocabulary. transformers' reader refuses some of the tensor types that `gguf` can dequantise.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from warmchat.errors import StartupError
from warmchat.models.files import folder as files

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# Ollama's first files of gpt-oss gave MXFP4 a type number that ggml had retired, and a layout of their own.
EARLY_MXFP4 = ("gptoss", 4)
LENGTH = struct.Struct("<Q")
NUMBER_FORMATS = {
    GGUFValueType.UINT8: "<B",
    GGUFValueType.INT8: "<b",
    GGUFValueType.UINT16: "<H",
    GGUFValueType.INT16: "<h",
    GGUFValueType.UINT32: "<I",
    GGUFValueType.INT32: "<i",
    GGUFValueType.UINT64: "<Q",
    GGUFValueType.INT64: "<q",
    GGUFValueType.FLOAT32: "<f",
    GGUFValueType.FLOAT64: "<d",
    GGUFValueType.BOOL: "<?",
}


@dataclass(frozen=True)
class StringArray:
    """An array of strings that stays in the file until it is asked for, as a vocabulary is large."""

    path: Path
    start: int
    count: int

    def read(self) -> list[str]:
        with _open_cursor(self.path) as cursor:
            cursor.position = self.start
            return [cursor.string() for _ in range(self.count)]


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in torch's order, so that a matrix is [output, input]
    path: Path
    start: int  # in the file
    has_paired_codes: bool = False  # it is MXFP4 with its codes in the order of the safetensors files

    @property
    def size(self) -> int:
        """In bytes."""
        block_weights, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]  # an array is a `StringArray` or a numpy array
    tensors: list[TensorEntry]


def is_gguf(path: Path) -> bool:
    """By its name or its first bytes. Ollama stores its models with no suffix."""
    try:
        with path.open("rb") as file:
            return files.is_gguf_name(path.name) or file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error


def read_header(path: Path) -> Header:
    """Raises `StartupError` unless the file is a GGUF that holds all the tensors that it lists."""
    try:
        _check_magic(path)
        with _open_cursor(path) as cursor:
            header = _parse(cursor)
        size, needed = path.stat().st_size, max((entry.start + entry.size for entry in header.tensors), default=0)
        if size < needed:
            raise ValueError(f"it is truncated, with {size:,} of its {needed:,} bytes: download it again")
    except (struct.error, OverflowError):
        raise StartupError(f"cannot read {path}: it is truncated or damaged in its header: download it again") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from error
    return header


def _check_magic(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(len(MAGIC))
    if not start:
        raise ValueError("it is empty")
    if files.is_lfs_pointer(path):
        raise ValueError(files.LFS_POINTER)
    if start != MAGIC:
        raise ValueError(f"it is not a GGUF file, as it starts with {start!r} and not {MAGIC!r}")


class _Cursor:
    """Reading past the end of the file raises `struct.error`."""

    def __init__(self, path: Path, content: mmap.mmap) -> None:
        self.path, self._content, self.position = path, content, 0

    def numbers(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(layout, self._content, self.position)
        self.position += struct.calcsize(layout)
        return values

    def string(self) -> str:
        (length,) = LENGTH.unpack_from(self._content, self.position)
        self.position += LENGTH.size
        return self._bytes(length).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.ARRAY:
            return self._array()
        (number,) = self.numbers(_number_format(kind))
        # The shortest decimal that gives this float32 is what the author wrote: 0.95, and not 0.949999988.
        return float(str(np.float32(number))) if kind == GGUFValueType.FLOAT32 else number

    def _array(self) -> Any:
        kind, count = self.numbers("<IQ")
        if kind == GGUFValueType.ARRAY:
            return [self._array() for _ in range(count)]
        if kind != GGUFValueType.STRING:
            dtype = np.dtype(_number_format(kind))
            return np.frombuffer(self._bytes(count * dtype.itemsize), dtype)
        strings = StringArray(self.path, self.position, count)
        for _ in range(count):
            self.position += LENGTH.size + LENGTH.unpack_from(self._content, self.position)[0]
        return strings

    def _bytes(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._content):
            raise struct.error("past the end of the file")
        return self._content[start : self.position]


@contextmanager
def _open_cursor(path: Path) -> Iterator[_Cursor]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield _Cursor(path, content)


def _number_format(kind: int) -> str:
    if kind not in NUMBER_FORMATS:
        raise ValueError(f"it is damaged: its metadata has a value of the unknown type {kind}")
    return NUMBER_FORMATS[GGUFValueType(kind)]


def _parse(cursor: _Cursor) -> Header:
    _, version, tensor_count, value_count = cursor.numbers("<4sIQQ")
    if version not in VERSIONS:
        is_big_endian = int.from_bytes(version.to_bytes(4, "little"), "big") in VERSIONS
        found = "a big-endian GGUF" if is_big_endian else f"GGUF version {version}"
        raise ValueError(f"it is {found}: expected version 2 or 3, little-endian")
    metadata = {}
    for _ in range(value_count):
        if not (key := cursor.string()):  # as in the run of zeros that an unfinished download leaves
            raise struct.error("a key is empty")
        metadata[key] = cursor.value(*cursor.numbers("<I"))
    table = [_tensor_row(cursor, metadata.get("general.architecture")) for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError("it is damaged: its general.alignment is not a positive integer")
    data_start = cursor.position + -cursor.position % alignment
    return Header(metadata, [replace(entry, start=data_start + entry.start) for entry in table if entry])


def _tensor_row(cursor: _Cursor, architecture: object) -> TensorEntry | None:
    """Its start is counted from the first tensor's. None for the empty RoPE factors that Ollama gives a Phi-3."""
    name, (dimensions,) = cursor.string(), cursor.numbers("<I")
    if not 1 <= dimensions <= 4:
        raise struct.error("ggml has no such tensor")
    *sizes, kind, start = cursor.numbers(f"<{dimensions}QIQ")
    if sizes == [0] and name.startswith("rope_factors_"):
        return None
    if is_early_mxfp4 := isinstance(architecture, str) and (architecture, kind) == EARLY_MXFP4:
        kind = GGMLQuantizationType.MXFP4
    if kind not in GGML_QUANT_SIZES:
        raise ValueError(
            f"its tensor {name!r:.80} has the unknown type {kind}: upgrade the gguf package, or use another file"
        )
    kind = GGMLQuantizationType(kind)
    if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[kind][0]:
        raise ValueError(f"it is damaged: the rows of its tensor {name!r:.80} are not whole {kind.name} blocks")
    return TensorEntry(name, kind, tuple(reversed(sizes)), cursor.path, start, is_early_mxfp4)
