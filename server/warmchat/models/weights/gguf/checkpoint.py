"""A GGUF model as a `Checkpoint`. Everything comes from the file, and nothing from the folder that it is in."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.fingerprint import fingerprint_files
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.tokenizer.gguf import build_tokenizer
from warmchat.models.tokenizer.token_table import read_token_table
from warmchat.models.weights.gguf import other_architectures
from warmchat.models.weights.gguf.architectures import ARCHITECTURES
from warmchat.models.weights.gguf.file import GgufFile, open_gguf
from warmchat.models.weights.gguf.ollama import translate_ollama
from warmchat.models.weights.gguf.rope import ROPE_TENSORS
from warmchat.models.weights.gguf.tensor_types import gpu_size, loaded_size, quantisation_label, widened_types
from warmchat.models.weights.gguf.unread_keys import check_all_read
from warmchat.models.weights.gguf.weights import NativeWeights, Weights
from warmchat.sizes import format_size

log = logging.getLogger(__name__)

SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
DRAFT_ARCHITECTURES = ("eagle3", "dflash", "dspark", "gemma4-assistant")
NO_POOLING = (0, -1, 2**32 - 1)  # "none", and "unspecified" as a signed and as an unsigned number


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    file: GgufFile = field(kw_only=True, compare=False, repr=False)

    @cached_property
    def whole_config(self) -> Any:
        with _reading(self.name):
            file, native = replace(self.file, read_keys=set()), ARCHITECTURES.get(self.file.architecture)
            if file.get("pooling_type", 0) not in NO_POOLING:
                raise ValueError("it has a pooling_type, so it is an embedding or ranking model and cannot chat")
            fields = native.config_fields(file) if native else other_architectures.config_fields(file)
            check_all_read(file)
            if native:  # a config's default ids belong to one model's vocabulary
                fields |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
            return AutoConfig.for_model(**fields)

    @cached_property
    def adapter_folder(self) -> None:
        return None

    @property
    def folders(self) -> list[Path]:
        return []

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_files(self.file.paths, self.cache_dir)

    @cached_property
    def tensor_files(self) -> dict[str, tuple[Path, str]]:
        with _reading(self.name):
            sources = self._weights.sources
            self._check_all_used({source for each in sources.values() for source in each})
        return {name: (self.file.tensors[first].path, first) for name, (first, *_) in sources.items()}

    @property
    def quantisation(self) -> str:
        return quantisation_label(self.file)

    @property
    def stored_bytes(self) -> int:
        """A tensor that is widened to 8 bits counts at that size."""
        return sum(map(loaded_size, self.file.tensors.values()))

    @property
    def gpu_bytes(self) -> int:
        return sum(map(gpu_size, self.file.tensors.values()))

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        return self._weights.stored(self._stored_name(name))

    def tensor(self, name: str) -> torch.Tensor:
        return self._weights.tensor(self._stored_name(name))

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self._weights.table_rows(self._stored_name(name), rows)

    def tokenizer(self) -> Any:
        with _reading(f"the tokenizer of {self.name}"):
            return build_tokenizer(self.file)

    def generation_config(self) -> dict[str, Any]:
        """The end tokens and sampling defaults, under the names that generation_config.json has for them."""
        with _reading(f"the tokenizer of {self.name}"):
            settings: dict[str, Any] = {"eos_token_id": sorted(read_token_table(self.file).end_tokens())}
        for key, name in SAMPLING_KEYS.items():
            if isinstance(value := self.file.metadata.get(f"general.sampling.{key}"), int | float):
                settings[name] = value
        return settings

    @cached_property
    def _weights(self) -> Weights:
        if self.file.architecture in ARCHITECTURES:
            return NativeWeights(self.file, self.config, self.skeleton)
        return other_architectures.ProcessedWeights(self.file, self.config, self.skeleton)

    def _stored_name(self, name: str) -> str:
        if name not in self.tensor_files:
            name = self.skeleton.tied.get(name, name)
        if name not in self.tensor_files:
            raise Unsuitable(f"the checkpoint has no tensor {name}")
        return name

    def _check_all_used(self, used: set[str]) -> None:
        """A tensor with no place in the model is a part of it that would silently be left out."""
        draft_layers = range(self.file.get("nextn_predict_layers", 0))  # multi-token prediction, which is optional
        optional = (*ROPE_TENSORS, *(f"blk.{self.config.num_hidden_layers + layer}." for layer in draft_layers))
        # Files of Gemma 4 may keep the key and value projections of the layers that read another's KV.
        layers = self.config.num_hidden_layers
        sharing = range(layers - self.file.get("attention.shared_kv_layers", 0), layers)
        optional += tuple(f"blk.{layer}.attn_{part}" for layer in sharing for part in "kv")
        if unused := [name for name in self.file.tensors if name not in used and not name.startswith(optional)]:
            raise ValueError(f"transformers' {self.config.model_type} has no place for its tensor {unused[0]!r:.80}")


def open_checkpoint(name: str, paths: Sequence[Path], cache_dir: Path | None) -> GgufCheckpoint:
    """`paths` are all the parts of the model, in order."""
    with _reading(name):
        file = translate_ollama(open_gguf(paths))
        checkpoint = GgufCheckpoint(name, paths[0].parent, cache_dir=cache_dir, file=file)
        _check_architecture(checkpoint.file)
        widened = widened_types(checkpoint.file)
    if widened and checkpoint.file.architecture in ARCHITECTURES:
        log.warning(
            "The kernels have no %s, so those tensors of %s are widened to 8 bits, and its weights take %s",
            " or ".join(widened),
            name,
            format_size(checkpoint.stored_bytes),
        )
    return checkpoint


def _check_architecture(file: GgufFile) -> None:
    if file.metadata.get("general.type") == "adapter":
        raise ValueError("it is a LoRA adapter: merge it into its model with llama.cpp's llama-export-lora")
    if file.architecture == "clip":
        raise ValueError("it is an image projector (mmproj): give the language model's file")
    if _is_draft_head(file):
        raise ValueError(f"it is {files.DRAFT_HEAD}")
    if file.architecture not in ARCHITECTURES and not other_architectures.transformers_reads(file.architecture):
        raise ValueError(
            f"its architecture {file.architecture!r:.40} cannot be read from GGUF: "
            "use the safetensors model that it was made from"
        )
    if not file.tensors:
        raise ValueError("it holds no tensors")


def _is_draft_head(file: GgufFile) -> bool:
    """A multi-token prediction head has its model's architecture and metadata, but only the last of its blocks."""
    lacks_first_block = not any(name.startswith("blk.0.") for name in file.tensors)
    is_mtp_head = bool(file.get("nextn_predict_layers")) and lacks_first_block
    return is_mtp_head or file.architecture in DRAFT_ARCHITECTURES or files.is_draft_head_name(file.paths[0].name)


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # metadata can have any type, and each family validates its fields in its own way
        # A library's message may quote the file, whose control characters must not reach a terminal.
        cause = "".join(each if each.isprintable() else repr(each)[1:-1] for each in first_line(error))
        raise StartupError(f"cannot load {what}: {cause}") from error
