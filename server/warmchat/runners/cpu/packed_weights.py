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
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import transformers
import xxhash
from filelock import FileLock
from numpy.typing import NDArray

from warmchat.models.progress import Progress
from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.reference.forward import ReadTensor
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.ngram_hashes import NgramEmbeddings, open_ngram_embeddings
from warmchat.runners.cpu import packing
from warmchat.runners.cpu.embeddings import EmbeddingTable
from warmchat.runners.cpu.kernels import target
from warmchat.runners.cpu.kernels.layout import Floats, Ints, aligned_zeros
from warmchat.runners.cpu.packed_copies import FOLDER, PARTIAL, Label
from warmchat.runners.cpu.packing import EMBEDDINGS, EXPECTED, FILES, INPUT_ORDERS, OPERATIONS, VECTORS, WEIGHTS
from warmchat.runners.cpu.quantising import Weights
from warmchat.runners.cpu.sources import PACKER, source_digest

PACKER_DIGEST = source_digest(PACKER)  # at import, as an upgrade may replace the files under a running server
CHECKSUMS, LOCK = "checksums.json", "packing.lock"
READERS, PIECE_BYTES = 4, 32 << 20
UNUSED_SECONDS = 86400  # another version's copy stays this long, as replicas of both may run during an upgrade


@dataclass(frozen=True)
class PackedModel:
    spec: ModelSpec
    digest: str  # of the spec and of the bytes that the kernels read; packing the same bytes again keeps it
    operations: NDArray[np.void]
    formats: list[WeightFormat]
    weights: NDArray[np.uint8]
    input_orders: Ints
    vectors: Floats
    embeddings: EmbeddingTable
    layer_inputs: EmbeddingTable | None
    ngram_embeddings: list[NgramEmbeddings]  # these read the checkpoint's own files
    expected_logits: Floats  # transformers' own, for the start-up check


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
        if not _verified_checksums(folder):  # another server may have packed it while we waited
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
    try:
        weights = _read_weights(folder / WEIGHTS)
    except OSError:
        return None
    if not (checksums := _verified_checksums(folder, weights)):
        return None
    spec, embeddings = source.spec, EmbeddingTable(folder / EMBEDDINGS)
    table, orders, vectors, expected = (
        np.load(folder / each) for each in (OPERATIONS, INPUT_ORDERS, VECTORS, EXPECTED)
    )
    layer_inputs = EmbeddingTable(folder / packing.LAYER_INPUTS) if spec.layer_inputs else None
    formats = packing.read_formats(folder)
    digest = xxhash.xxh3_64_hexdigest(f"{spec} {[checksums[name] for name in FILES if name != EXPECTED]}".encode())
    tables = embeddings, layer_inputs, open_ngram_embeddings(source.source, spec)
    return PackedModel(spec, digest, table, formats, weights, orders, vectors, *tables, expected)


def _read_weights(path: Path) -> NDArray[np.uint8]:
    """Copy the file into huge pages, which stream faster than a mapped file. Several threads share the page faults."""
    weights = aligned_zeros((path.stat().st_size,), np.uint8)

    def read_piece(start: int) -> None:
        with path.open("rb") as file:
            file.seek(start)
            file.readinto(weights[start : start + PIECE_BYTES].data)

    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(read_piece, range(0, len(weights), PIECE_BYTES)))
    return weights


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


def _verified_checksums(folder: Path, weights: NDArray[np.uint8] | None = None) -> dict[str, str] | None:
    """Each file's checksum, or None if any file is missing or damaged. Pass `weights` to save reading them again."""
    try:
        sums = {} if weights is None else {WEIGHTS: xxhash.xxh3_64_hexdigest(weights.data)}
        sums |= {name: _checksum(folder / name) for name in FILES if name not in sums}
        return sums if json.loads((folder / CHECKSUMS).read_text()) == sums else None
    except (OSError, ValueError):
        return None
