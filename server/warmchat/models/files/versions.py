"""Digests that change whenever a model's files, or the code that reads them, do. No file of a model is opened."""

import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import xxhash

from warmchat.model_names import is_ollama_name
from warmchat.models.files.fingerprint import file_version, has_settled
from warmchat.models.files.ollama_folder import find_manifest
from warmchat.models.files.search import on_this_machine, search_for

PACKAGE = Path(__file__).parents[2]
LIBRARIES = ("torch", "transformers", "tokenizers", "numba", "llvmlite", "numpy", "gguf", "safetensors")


def model_files(name: str, revision: str | None = None, may_open: Callable[[str], bool] = lambda _: True) -> list[Path]:
    """All that a load may read, or none if the model is not all here. Raises `StartupError`."""
    if is_ollama_name(name):
        manifest = find_manifest(name)
        return [*filter(None, [manifest.config]), *(blob for blobs in manifest.layers.values() for blob in blobs)]
    found, adapter = search_for(name, revision, on_this_machine, may_open)
    if not found:
        return []
    if not found.path.is_dir():  # its other parts, its projector and its draft head lie beside it, or one folder up
        return [found.path, *found.path.parent.glob("*.gguf"), *found.path.parent.parent.glob("*mmproj*.gguf")]
    folders = [found.path, *([adapter.folder] if adapter else [])]
    return [
        path for folder in folders for pattern in ("*", "*/*.jinja") for path in folder.glob(pattern) if path.is_file()
    ]


def versions_of(paths: Iterable[Path]) -> dict[str, str]:
    return {ascii(str(path.absolute())): file_version(path.stat()) for path in sorted(paths) if path.is_file()}


def files_digest(paths: Collection[Path]) -> str | None:
    """None if there are none, or one may still be changing."""
    with suppress(OSError):
        if paths and all(_is_blob(path) or has_settled(path.stat()) for path in paths):
            return xxhash.xxh3_128_hexdigest(repr(versions_of(paths)).encode())
    return None


def _is_blob(path: Path) -> bool:
    """The Hugging Face cache and Ollama name a download for its content, and put it in place only when it is whole."""
    return path.resolve().parent.name == "blobs"


def code_digest() -> str:
    digest = xxhash.xxh3_128(repr((sys.version, [metadata.version(each) for each in LIBRARIES])).encode())
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
