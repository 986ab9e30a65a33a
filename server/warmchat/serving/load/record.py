"""What a load on the fused runner found out, and that its checks passed. With it, a later start needs no torch.

A record lies in the packed model's folder, as `start-KEY.npz`, and so goes when that does.
"""

import io
import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict
from tokenizers import Tokenizer

from warmchat.errors import first_line
from warmchat.models.files.versions import versions_of
from warmchat.models.spec.model import ModelSpec
from warmchat.models.spec.streams import NgramsSpec
from warmchat.models.tokenizer.wrapper import WrappedTokenizer
from warmchat.models.weights.disk_table import DiskTable, TableLayout
from warmchat.models.weights.ngram_hashes import NgramEmbeddings, NgramHashes
from warmchat.prompt.multimodal.images import ImageMarkup
from warmchat.runners.cpu.packed_copies import FOLDER
from warmchat.runners.cpu.packed_model import CHECKSUMS, FILES, PackedModel, open_packed
from warmchat.serving.load.contexts import Contexts
from warmchat.serving.load.profiling import StepCosts
from warmchat.serving.local_model import LocalModel
from warmchat.serving.pool.details import Details

log = logging.getLogger(__name__)

KEPT_RECORDS = 4  # for each packed model, as servers with other flags or versions may share it
FACTS, TOKENIZER = "facts", "tokenizer"


class _Stored(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", ser_json_bytes="hex", val_json_bytes="hex")


class NgramFacts(_Stored):
    spec: NgramsSpec
    hashes: NgramHashes
    table: TableLayout  # in the model's own files, whose versions are part of the record's key

    @classmethod
    def of(cls, embeddings: NgramEmbeddings) -> "NgramFacts":
        assert isinstance(embeddings.table, DiskTable)
        return cls(spec=embeddings.spec, hashes=embeddings.hashes, table=embeddings.table.layout)

    def open(self) -> NgramEmbeddings:
        return NgramEmbeddings(self.spec, self.hashes, DiskTable(self.table))


class PackedFiles(_Stored):
    folder: str
    spec: ModelSpec
    ngrams: list[NgramFacts]
    versions: dict[str, str]  # of its files, when their checksums were last found right

    @classmethod
    def of(cls, packed: PackedModel) -> "PackedFiles":
        ngrams = list(map(NgramFacts.of, packed.ngram_embeddings))
        return cls(folder=packed.folder.name, spec=packed.spec, ngrams=ngrams, versions=_versions(packed.folder))

    def open(self, cache_dir: Path) -> PackedModel | None:
        """None if a file has changed or gone."""
        folder = cache_dir / FOLDER / self.folder
        with suppress(OSError):
            os.utime(folder)  # so that servers of other versions do not sweep it
        with suppress(OSError):
            if _versions(folder) == self.versions:
                return open_packed(folder, self.spec, [each.open() for each in self.ngrams])
        return None


def _versions(folder: Path) -> dict[str, str]:
    return versions_of(folder / name for name in (*FILES, CHECKSUMS))


class HeadFacts(_Stored):
    name: str
    size: int
    packed: PackedFiles


class ImageFacts(_Stored):
    markup: ImageMarkup
    size: int  # of the tower


class Facts(_Stored):
    packed: PackedFiles
    precision: str
    fingerprint: str
    memory: int  # that its weights take
    has_smaller_precision: bool  # which `auto` would choose if memory were short
    contexts: Contexts
    embedding_width: int
    tokenizer_settings: dict[str, Any]
    generation_config: dict[str, Any]
    preamble: list[dict[str, str]]
    details: Details
    notes: dict[str, str]
    head: HeadFacts | None = None
    images: ImageFacts | None = None
    costs: StepCosts | None = None  # None for a draft model


@dataclass(frozen=True)
class Record:
    key: str
    facts: Facts
    tokenizer_json: bytes
    head_vectors: dict[str, NDArray[Any]]

    def tokenizer(self) -> Any:
        return WrappedTokenizer(Tokenizer.from_buffer(self.tokenizer_json), **self.facts.tokenizer_settings)

    def with_costs(self, model: LocalModel) -> "Record":
        costs = StepCosts(model.step_time, model.token_cost)
        return replace(self, facts=self.facts.model_copy(update={"costs": costs}))

    def save(self, cache_dir: Path) -> None:
        """It does nothing if the folder is read-only, or if the facts would not read back as they are."""
        folder, text = cache_dir / FOLDER / self.facts.packed.folder, self.facts.model_dump_json().encode()
        if repr(Facts.model_validate_json(text)) != repr(self.facts):
            log.debug("The next start will check the model again, as JSON cannot hold what this one found")
            return
        texts = {FACTS: np.frombuffer(text, np.uint8), TOKENIZER: np.frombuffer(self.tokenizer_json, np.uint8)}
        np.savez(content := io.BytesIO(), allow_pickle=False, **texts, **self.head_vectors)
        try:
            (folder / _file_name(self.key)).write_bytes(content.getvalue())
            for old in sorted(folder.glob(_file_name("*")), key=lambda path: path.stat().st_mtime)[:-KEPT_RECORDS]:
                old.unlink()
        except OSError as error:
            log.debug("The next start will check the model again: %s", first_line(error))


def find_record(key: str | None, cache_dir: Path) -> Record | None:
    """None if it is missing, or fails the archive's checksums, as one does that is still being written."""
    if not key:
        return None
    for path in (cache_dir / FOLDER).glob(f"*/{_file_name(key)}"):
        with (
            suppress(OSError, ValueError, EOFError, KeyError, BadZipFile),
            path.open("rb") as file,
            np.load(file) as archive,
        ):
            arrays = dict(archive)
            facts = Facts.model_validate_json(arrays.pop(FACTS).tobytes())
            return Record(key, facts, arrays.pop(TOKENIZER).tobytes(), arrays)
    return None


def _file_name(key: str) -> str:
    return f"start-{key}.npz"
