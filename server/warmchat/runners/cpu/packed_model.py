"""Opens the files of a packed model. It needs no torch."""

import json
import mmap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmchat.models.quantise.weight_format import WeightFormat
from warmchat.models.spec.model import ModelSpec
from warmchat.models.weights.ngram_hashes import NgramEmbeddings
from warmchat.runners.cpu.embeddings import EmbeddingTable
from warmchat.runners.cpu.kernels.layout import Floats, Ints

OPERATIONS, FORMATS, WEIGHTS, INPUT_ORDERS = "operations.npy", "formats.json", "weights.bin", "orders.npy"
VECTORS, EMBEDDINGS, LAYER_INPUTS, EXPECTED = "vectors.npy", "embeddings.npy", "layer_inputs.npy", "expected.npy"
FILES = (OPERATIONS, FORMATS, WEIGHTS, INPUT_ORDERS, VECTORS, EMBEDDINGS, LAYER_INPUTS, EXPECTED)
CHECKSUMS = "checksums.json"


@dataclass(frozen=True)
class PackedModel:
    folder: Path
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

    @property
    def expected_logits(self) -> Floats:
        """transformers' own, for the start-up check."""
        logits: Floats = np.load(self.folder / EXPECTED)
        return logits


def open_packed(folder: Path, spec: ModelSpec, ngram_embeddings: list[NgramEmbeddings]) -> PackedModel:
    """The caller has made sure that the files are whole."""
    checksums = json.loads((folder / CHECKSUMS).read_text())
    digest = xxhash.xxh3_64_hexdigest(f"{spec} {[checksums[name] for name in FILES if name != EXPECTED]}".encode())
    fields = json.loads((folder / FORMATS).read_text())
    return PackedModel(
        folder=folder,
        spec=spec,
        digest=digest,
        operations=np.load(folder / OPERATIONS),
        formats=[WeightFormat(**each | {"levels": tuple(each["levels"])}) for each in fields],
        weights=_mapped(folder / WEIGHTS),
        input_orders=np.load(folder / INPUT_ORDERS),
        vectors=np.load(folder / VECTORS),
        embeddings=EmbeddingTable(folder / EMBEDDINGS),
        layer_inputs=EmbeddingTable(folder / LAYER_INPUTS) if spec.layer_inputs else None,
        ngram_embeddings=ngram_embeddings,
    )


def _mapped(path: Path) -> NDArray[np.uint8]:
    """Servers on one machine share these pages. The system reads them ahead, or a reply might wait for an expert."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    for advice in ("MADV_HUGEPAGE", "MADV_WILLNEED"):
        with suppress(AttributeError, OSError):  # this system lacks it
            memory.madvise(getattr(mmap, advice))
    return np.frombuffer(memory, np.uint8)
