"""Opens a GGUF model. Everything but its image projector comes from the file, and not from the folder that it is in."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.container import Container
from warmchat.models.files.projector import WITH_IMAGES, projector_beside, projector_type
from warmchat.models.files.template_sources import template_source
from warmchat.models.progress import Progress
from warmchat.models.tokenizer.gguf import build_tokenizer
from warmchat.models.tokenizer.token_table import read_token_table
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.gguf import other_architectures
from warmchat.models.weights.gguf.architectures import ARCHITECTURES
from warmchat.models.weights.gguf.file import GgufFile, reading
from warmchat.models.weights.gguf.gemma4 import PROJECTOR_TYPE
from warmchat.models.weights.gguf.reader import GgufReader, open_file, read_config
from warmchat.models.weights.gguf.tensor_types import loaded_size, widened_types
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
NAME_KEYS = ("general.name", "general.finetune")


class GgufContainer(Container):
    guesses_end_tokens = True

    def __init__(self, name: str, file: GgufFile, projector: Path | None) -> None:
        self._name, self.file, self.projector = name, file, projector
        self.own_names = [str(file.metadata.get(key, "")) for key in NAME_KEYS]

    @property
    def weight_paths(self) -> Sequence[Path]:
        return self.file.paths

    @cached_property
    def config(self) -> ModelConfig:
        return read_config(self._name, self.file)

    @cached_property
    def reader(self) -> GgufReader:
        return GgufReader(self.config, self.file)

    def tokenizer(self) -> Any:
        with reading(f"the tokenizer of {self._name}"):
            return build_tokenizer(self.file)

    def generation_config(self) -> dict[str, Any]:
        with reading(f"the tokenizer of {self._name}"):
            settings: dict[str, Any] = {"eos_token_id": sorted(read_token_table(self.file).end_tokens())}
        for key, name in SAMPLING_KEYS.items():
            if isinstance(value := self.file.metadata.get(f"general.sampling.{key}"), int | float):
                settings[name] = value
        return settings

    def template_source(self) -> str | None:
        return template_source(self.file, read_token_table(self.file).tokens)


def open_checkpoint(
    name: str, paths: Sequence[Path], cache_dir: Path | None, progress: Progress | None = None
) -> Checkpoint:
    """`paths` are all the parts of the model, in order. Only with `progress` may its projector be downloaded."""
    container = GgufContainer(name, *open_model(name, paths, lambda: projector_beside(paths[0], progress)))
    return Checkpoint(name, paths[0].parent, cache_dir=cache_dir, model_file=container)


def open_model(
    name: str, paths: Sequence[Path], find_projector: Callable[[], Path | None]
) -> tuple[GgufFile, Path | None]:
    """The model, and the file with its vision tower if the server can run that."""
    with reading(name):
        file = open_file(paths)
        _check_architecture(file)
        widened = widened_types(file)
    if widened and file.architecture in ARCHITECTURES:
        log.warning(
            "The kernels have no %s, so those tensors of %s are widened to 8 bits, and its weights take %s",
            " or ".join(widened),
            name,
            format_size(sum(map(loaded_size, file.tensors.values()))),
        )
    if file.architecture not in WITH_IMAGES:
        return file, None
    if (projector := find_projector()) and (kind := projector_type(projector)) is not None:
        return replace(file, metadata=file.metadata | {PROJECTOR_TYPE: kind}), projector
    return file, paths[0] if file.has_vision_tower else None


def _check_architecture(file: GgufFile) -> None:
    if file.metadata.get("general.type") == "adapter":
        raise ValueError("it is a LoRA adapter: merge it into its model with llama.cpp's llama-export-lora")
    if file.architecture == "clip":
        raise ValueError("it is an image projector (mmproj): give the language model's file")
    if is_draft_head(file):
        raise ValueError(f"it is {files.DRAFT_HEAD}")
    if file.architecture not in ARCHITECTURES and not other_architectures.transformers_reads(file.architecture):
        raise ValueError(
            f"its architecture {file.architecture!r:.40} cannot be read from GGUF: "
            "use the safetensors model that it was made from"
        )
    if not file.tensors:
        raise ValueError("it holds no tensors")


def is_draft_head(file: GgufFile) -> bool:
    """A multi-token prediction head has its model's architecture and metadata, but only the last of its blocks."""
    lacks_first_block = not any(name.startswith("blk.0.") for name in file.tensors)
    is_mtp_head = bool(file.get("nextn_predict_layers")) and lacks_first_block
    return is_mtp_head or file.architecture in DRAFT_ARCHITECTURES or files.is_draft_head_name(file.paths[0].name)
