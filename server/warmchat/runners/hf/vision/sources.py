"""Where a tower's config, weights and processor settings come from: a checkpoint's folder, or a GGUF's projector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.models.files import folder as files
from warmchat.models.files.fingerprint import fingerprint_files
from warmchat.models.reference.skeleton import Skeleton
from warmchat.models.weights.config import ModelConfig
from warmchat.models.weights.formats import choose_reader
from warmchat.models.weights.lora import load_lora
from warmchat.models.weights.lora_reader import LoraReader
from warmchat.models.weights.reader import Reader
from warmchat.runners.cpu.encoders.encoder import fused_bytes
from warmchat.runners.hf.vision.families import family_of, family_of_projector
from warmchat.runners.hf.vision.family import ImageFamily
from warmchat.runners.hf.vision.names import renamed
from warmchat.runners.hf.vision.projector import Projector

HEADROOM = 1.25  # for activations
PROCESSOR_CONFIG, OLDER_PROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"


class TowerSource(ABC):
    """Making one reads no weights. Whatever is missing raises, with the cause as its message."""

    family: type[ImageFamily]
    config: Any  # the tower's
    text_config: Any

    @cached_property
    def modules(self) -> nn.ModuleDict:
        """On the meta device, where they take no memory."""
        with torch.device("meta"):
            return self.family.build_tower(self.config, self.text_config).eval()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.modules.state_dict().items()}

    @cached_property
    def layers(self) -> list[nn.Module]:
        """The transformer layers among the `modules`, if the fused kernels can run them."""
        layers = list(self.modules.get_submodule(name).children()) if (name := self.family.layers_name) else []
        return layers if layers and self.family.encoder_layer(layers[0], self.config).is_supported else []

    def is_in_layers(self, name: str) -> bool:
        """For one of the `shapes`."""
        return name.startswith(f"{self.family.layers_name}.")

    def size(self, dtype: torch.dtype, *, is_fused: bool, most_tokens: int | None = None) -> int:
        """The bytes that it takes to run. `most_tokens` is `--image-tokens`."""
        floats = [shape for name, shape in self.shapes.items() if not (is_fused and self.is_in_layers(name))]
        size = int(HEADROOM * dtype.itemsize * sum(map(math.prod, floats)))
        if is_fused:
            layer = self.family.encoder_layer(self.layers[0], self.config)
            size += fused_bytes(layer, len(self.layers), self.family.most_patches(self.config, most_tokens))
        return size

    @property
    @abstractmethod
    def paths(self) -> Collection[Path]:
        """The files that hold its weights."""

    @abstractmethod
    def processor_settings(self) -> dict[str, Any]: ...

    @abstractmethod
    def check_weights(self) -> None:
        """Raise unless the files list all of the tower's tensors."""

    @abstractmethod
    def read(self, name: str) -> Tensor:
        """One of the `shapes`, in any float type."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Of any weights that the checkpoint's own fingerprint leaves out."""


class FolderTower(TowerSource):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, whole = checkpoint, checkpoint.whole_config
        self.family, self.text_config = family_of(whole), checkpoint.container.config.text
        if whole.vision_config is None:
            raise Unsuitable("its config has no vision tower")
        self.config = self.family.vision_config(whole)

    @property
    def paths(self) -> Collection[Path]:
        return {path for path, _ in self._reader.tensor_files.values()}

    def processor_settings(self) -> dict[str, Any]:
        for folder in self._checkpoint.folders:
            settings = files.read_json(folder / PROCESSOR_CONFIG).get("image_processor")
            if settings := settings or files.read_json(folder / OLDER_PROCESSOR_CONFIG):
                return dict(settings)
        raise Unsuitable(f"its files lack {OLDER_PROCESSOR_CONFIG}")

    def check_weights(self) -> None:
        if missing := self.shapes.keys() - self._reader.tensor_files.keys():
            raise Unsuitable(f"its weights lack the vision tower's {min(missing)}")

    def read(self, name: str) -> Tensor:
        return self._reader.read(name)

    def fingerprint(self) -> str:
        return ""

    @cached_property
    def _reader(self) -> Reader:
        checkpoint, config = self._checkpoint, _TowerAsModel(self._checkpoint.container.config, self)
        reader = choose_reader(config, checkpoint.folder)
        return LoraReader(reader, load_lora(folder, config)) if (folder := checkpoint.adapter_folder) else reader


class _TowerAsModel(ModelConfig):
    """Shows a reader the tower in place of the text model, so that it dequantises and merges the tower's tensors."""

    def __init__(self, model: ModelConfig, tower: TowerSource) -> None:
        super().__init__(model.name, model.whole)
        self.text, self._tower = model.text, tower

    @cached_property
    def skeleton(self) -> Skeleton:
        modules = self._tower.modules
        linear = frozenset(f"{name}.weight" for name, each in modules.named_modules() if isinstance(each, nn.Linear))
        none = dict.fromkeys(("transposed", "experts", "routers", "tables"), frozenset[str]())
        return Skeleton(type(modules), self._tower.shapes, {}, {}, linear, embedding="", head="", **none)

    def text_name(self, name: str) -> str | None:
        name = renamed(name.removeprefix("model."), dict(self._tower.family.stored_names))
        return name if name.partition(".")[0] in self._tower.modules else None


class ProjectorTower(TowerSource):
    def __init__(self, checkpoint: Checkpoint, projector: Projector) -> None:
        self._projector, self._cache_dir, self.text_config = projector, checkpoint.cache_dir, checkpoint.config
        self.family = family_of_projector(projector, self.text_config)
        self.config, self._settings = self.family.read_projector(projector, self.text_config)

    @property
    def paths(self) -> Collection[Path]:
        return [self._projector.path]

    def processor_settings(self) -> dict[str, Any]:
        return self._settings

    def check_weights(self) -> None:
        for name, tensor in self.modules.state_dict().items():
            parts = self.family.gguf_names(name, self._projector)
            if (size := sum(map(self._projector.size, parts))) != tensor.numel():
                raise Unsuitable(f"it is another model's: its {parts[0]} has {size} values, and not {tensor.numel()}")

    def read(self, name: str) -> Tensor:
        parts = [self._projector.read(part) for part in self.family.gguf_names(name, self._projector)]
        return self.family.from_gguf(name, parts).reshape(self.shapes[name])

    def fingerprint(self) -> str:
        return fingerprint_files(self.paths, self._cache_dir)
