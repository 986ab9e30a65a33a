"""A model's config and tensors as the runners see them: the text model, with any LoRA adapter merged in."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from warmchat.models.files import folder as files
from warmchat.models.files.container import Container, FolderContainer
from warmchat.models.files.fingerprint import fingerprint_files
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.spec.quirks import Quirks
from warmchat.models.weights.disk_table import LookUpRows
from warmchat.models.weights.lora_reader import LoraReader
from warmchat.models.weights.reader import Reader, TensorFiles

if TYPE_CHECKING:
    from warmchat.models.weights.lora import Lora

GENERATING_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Checkpoint:
    """Files are read only when they are needed. `Container` and `Reader` describe what is passed on from them."""

    name: str
    folder: Path  # of the base model
    separate_adapter: files.SeparateAdapter | None = None
    cache_dir: Path | None = None  # where the files' hashes are remembered
    model_file: Container | None = field(default=None, compare=False, repr=False)  # if the model is not the folder

    @cached_property
    def container(self) -> Container:
        return self.model_file or FolderContainer(self.name, self.folder)

    @property
    def folders(self) -> list[Path]:
        """Where to look for a tokenizer, chat template or generation config. An adapter's own comes first."""
        return [*([self.separate_adapter.folder] if self.separate_adapter else []), *self.container.folders]

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the content of the config, the weights and the adapter, and on nothing else."""
        paths = [*self.container.config_paths, *self.container.weight_paths]
        if self.adapter_folder:
            paths += [self.adapter_folder / files.ADAPTER_CONFIG, self.adapter_folder / files.ADAPTER_WEIGHTS]
        return fingerprint_files(paths, self.cache_dir)

    def tokenizer(self) -> Any:
        return self.container.tokenizer()

    def generation_config(self) -> dict[str, Any] | None:
        return self.container.generation_config()

    @property
    def whole_config(self) -> Any:
        """The config as it is stored, with the vision tower's settings if there is one."""
        return self.container.config.whole

    @cached_property
    def config(self) -> Any:
        """The config of the model that a runner runs."""
        return self.lora.adapt(self.container.config.text) if self.lora else self.container.config.text

    @property
    def skeleton(self) -> Skeleton:
        return self.container.config.skeleton

    @property
    def quirks(self) -> Quirks:
        """Those of the whole model's family. A wrapped text model has its own."""
        return self.container.config.quirks

    @property
    def is_wrapped(self) -> bool:
        return self.quirks.wraps_text_model

    @property
    def can_generate(self) -> bool:
        """False for an encoder such as BERT, or a model of images or speech. It is a guess from the class's name."""
        names = self.whole_config.architectures or ["ForCausalLM"]
        return self.is_wrapped or any(name.endswith(GENERATING_CLASSES) for name in names)

    @property
    def context(self) -> int | None:
        """The longest sequence that the model was made for, if its config says."""
        text = self.config.get_text_config()
        return getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)

    @cached_property
    def adapter_folder(self) -> Path | None:
        """Where the adapter to merge is, if there is one."""
        if self.separate_adapter:
            return self.separate_adapter.folder
        return next(filter(files.has_adapter, self.container.folders), None)

    @cached_property
    def lora(self) -> "Lora | None":
        if not self.adapter_folder:
            return None
        from warmchat.models.weights.lora import load_lora  # here, so that a runner can be loaded without pydantic

        return load_lora(self.adapter_folder, self.container.config)

    @cached_property
    def reader(self) -> Reader:
        return LoraReader(self.container.reader, self.lora) if self.lora else self.container.reader

    @property
    def quantisation(self) -> str | None:
        return self.reader.quantisation

    @property
    def stored_bytes(self) -> int:
        return self.reader.stored_bytes

    @property
    def gpu_bytes(self) -> int:
        return self.reader.gpu_bytes

    @property
    def tensor_files(self) -> TensorFiles:
        return self.reader.tensor_files

    def tensor(self, name: str) -> torch.Tensor:
        """One tensor in float32. A buffer of 64-bit integers, which floats would round, is left as it is."""
        tensor = self.reader.floats(name)
        return tensor if tensor.dtype == torch.int64 else tensor.float()

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        return self.reader.stored(name)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        return self.reader.table_rows(self.reader.source_name(name), rows)

    def open_table(self, name: str) -> LookUpRows:
        return self.reader.open_table(name)
