"""The cache of packed models under `--cache-dir`, as `packed/NAME-KEY/`.

NAME says which model, precision and CPU a folder is for. KEY is a digest of all else that decides its bytes: the spec,
the packer's code (see `sources.py`) and the version of transformers, which computes the logits that are stored there.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import transformers
import xxhash
from filelock import FileLock

from warmchat.models.progress import Progress
from warmchat.models.reference.forward import ReadTensor
from warmchat.models.weights.ngram_hashes import open_ngram_embeddings
from warmchat.runners.cpu import packing
from warmchat.runners.cpu.kernels import target
from warmchat.runners.cpu.kernels.layout import Floats
from warmchat.runners.cpu.packed_copies import FOLDER, PARTIAL, Label
from warmchat.runners.cpu.packed_model import CHECKSUMS, FILES, PackedModel, open_packed
from warmchat.runners.cpu.quantising import Weights
from warmchat.runners.cpu.sources import PACKER, source_digest

PACKER_DIGEST = source_digest(PACKER)  # at import, as an upgrade may replace the files under a running server
LOCK = "packing.lock"
UNUSED_SECONDS = 86400  # another version's copy stays this long, as replicas of both may run during an upgrade


def load_packed(
    weights: Weights,
    name: str,
    expected_logits: Callable[[ReadTensor], Floats],
    cache_dir: Path,
    progress: Progress,
    label: Label | None = None,
) -> PackedModel:
    """Read the packed model, packing it first if its copy is missing or damaged. `name` identifies the weights."""
    root = cache_dir / FOLDER
    prefix = f"{name}-{weights.floats_as}-{target.PANEL}-"
    folder = root / f"{prefix}{_key(weights)}"
    with suppress(OSError):
        os.utime(folder)  # mark it as in use, so that servers of other versions do not sweep it
    with suppress(OSError), FileLock(root / LOCK, blocking=False):  # another server is packing, or it is read-only
        _sweep(root, prefix)
    progress("Loading weights", 0, 0)
    if packed := _read_checked(folder, weights):
        if label:  # the same weights may go by several names, and the latest is listed
            with suppress(OSError):  # the cache may be read-only
                label.write(folder)
        return packed
    progress("Waiting to pack weights", 0, 0)
    with FileLock(root / LOCK):
        if not _is_whole(folder):  # another server may have packed it while we waited
            shutil.rmtree(folder, ignore_errors=True)
            with tempfile.TemporaryDirectory(dir=root, prefix=PARTIAL) as temporary:
                (partial := Path(temporary, "model")).mkdir()
                packing.write_packed(weights, expected_logits, partial, progress)
                (partial / CHECKSUMS).write_text(json.dumps({name: _checksum(partial / name) for name in FILES}))
                if label:
                    label.write(partial)
                partial.rename(folder)
    progress("Loading weights", 0, 0)
    if packed := _read_checked(folder, weights):
        return packed
    raise OSError(f"the weights that were packed into {folder} cannot be read back")


def _read_checked(folder: Path, source: Weights) -> PackedModel | None:
    """None if the folder is missing or damaged."""
    return (
        open_packed(folder, source.spec, open_ngram_embeddings(source.source, source.spec))
        if _is_whole(folder)
        else None
    )


def _key(weights: Weights) -> str:
    facts = PACKER_DIGEST, weights.spec, target.PAGE, transformers.__version__
    return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _sweep(root: Path, prefix: str) -> None:
    """Remove what killed servers left, and outdated copies. The caller holds the lock, so nobody is packing."""
    outdated = [folder for folder in root.glob(f"{prefix}*") if time.time() - folder.stat().st_mtime > UNUSED_SECONDS]
    for folder in (*root.glob(f"{PARTIAL}*"), *outdated):
        shutil.rmtree(folder, ignore_errors=True)


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def _is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / CHECKSUMS).read_text()) == {name: _checksum(folder / name) for name in FILES})
    except (OSError, ValueError):
        return False
