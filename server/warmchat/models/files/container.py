"""What holds a model's config, weights and tokenizer: a folder, or a GGUF file (`files/gguf.py`)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from warmchat.errors import StartupError
from warmchat.models.files import folder as files
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.formats import choose_reader, read_config
from warmchat.models.weights.reader import Reader


class Container(ABC):
    folders: Sequence[Path] = ()  # where to look for a tokenizer, chat template, generation config or adapter
    config_paths: Sequence[Path] = ()  # the config's files, if it is not in the same file as the weights
    own_names: Sequence[str] = ()  # what the files call the model
    guesses_end_tokens: bool = False  # its generation config lists every token that looks like the end of a turn
    projector: Path | None = None  # the GGUF file that holds its vision tower, which may be the model's own

    @property
    @abstractmethod
    def weight_paths(self) -> Sequence[Path]: ...

    @property
    @abstractmethod
    def config(self) -> ModelConfig: ...

    @property
    @abstractmethod
    def reader(self) -> Reader: ...

    def tokenizer(self) -> Any:
        """The tokenizer that lies in the same file as the weights, or None."""
        return None

    def generation_config(self) -> dict[str, Any] | None:
        """Likewise the end tokens and sampling defaults, under the names that generation_config.json has for them."""
        return None

    @property
    def default_context(self) -> int | None:
        """The context that the model was set up with, where that is not simply its longest."""
        return None

    @property
    def preamble(self) -> list[dict[str, str]]:
        """The messages that it was set up to begin each chat with. A chat's own system message replaces theirs."""
        return []

    @property
    def is_chat_model(self) -> bool:
        """Whether its files say so in some way other than by a chat template."""
        return False

    def template_source(self) -> str | None:
        """A model whose chat template probably suits this one."""
        return None


class FolderContainer(Container):
    def __init__(self, name: str, folder: Path) -> None:
        self._name, self._folder = name, folder
        self.folders, self.config_paths = [folder], [folder / files.CONFIG]

    @property
    def weight_paths(self) -> list[Path]:
        return files.weight_files(self._folder)

    @cached_property
    def config(self) -> ModelConfig:
        return read_config(self._name, self._folder)

    @cached_property
    def reader(self) -> Reader:
        return choose_reader(self.config, self._folder)


class TextContainer(FolderContainer):
    """For a model that is not run here, and so may be of a family that transformers lacks."""

    @cached_property
    def config(self) -> ModelConfig:
        try:
            return read_config(self._name, self._folder)
        except StartupError:
            end_tokens = files.read_json(self._folder / files.CONFIG).get("eos_token_id")
            return ModelConfig(self._name, PreTrainedConfig.from_dict({"eos_token_id": end_tokens}))
