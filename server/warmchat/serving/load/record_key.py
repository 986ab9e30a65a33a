"""A digest of all that could change what a load finds out about a model. It opens none of the model's files."""

import sys
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path

import xxhash

from warmchat.errors import StartupError
from warmchat.model_names import is_ollama_name
from warmchat.models.files.fingerprint import file_version, has_settled
from warmchat.models.files.ollama_folder import find_manifest
from warmchat.models.files.search import on_this_machine, search_for
from warmchat.runners.cpu.kernels.target import HOST
from warmchat.runners.cpu.sources import PACKAGE
from warmchat.runners.threads import default_threads
from warmchat.serving.pool.budget import Share, may_open
from warmchat.settings import Settings

LIBRARIES = ("torch", "transformers", "tokenizers", "numba", "llvmlite", "numpy", "gguf", "safetensors")


def record_key(settings: Settings, share: Share | None = None) -> str | None:
    """None unless the model is all on this machine, and its files have not just been written."""
    try:
        paths = _model_files(settings, may_open(share))
        if not (paths and all(has_settled(path.stat()) for path in paths)):
            return None
        files = versions_of(paths)
    except (StartupError, OSError):
        return None
    flags = settings.model, settings.revision, settings.precision, settings.draft_model, settings.image_tokens
    machine = HOST, settings.threads or default_threads(), sys.version, [metadata.version(each) for each in LIBRARIES]
    digest = xxhash.xxh3_128(repr((flags, machine, files)).encode())
    for path in sorted(PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def versions_of(paths: Iterable[Path]) -> dict[str, str]:
    return {ascii(str(path.absolute())): file_version(path.stat()) for path in sorted(paths) if path.is_file()}


def _model_files(settings: Settings, is_allowed: Callable[[str], bool]) -> list[Path]:
    if is_ollama_name(settings.model):
        manifest = find_manifest(settings.model)
        return [*filter(None, [manifest.config]), *(blob for blobs in manifest.layers.values() for blob in blobs)]
    found, adapter = search_for(settings.model, settings.revision, on_this_machine, is_allowed)
    if not found:
        return []
    if not found.path.is_dir():  # its other parts, its projector and its draft head lie beside it, or one folder up
        return [found.path, *found.path.parent.glob("*.gguf"), *found.path.parent.parent.glob("*mmproj*.gguf")]
    folders = [found.path, *([adapter.folder] if adapter else [])]
    return [
        path for folder in folders for pattern in ("*", "*/*.jinja") for path in folder.glob(pattern) if path.is_file()
    ]
