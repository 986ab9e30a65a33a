"""The interface of every format's reader."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch

from warmchat.errors import Unsuitable
from warmchat.models.quantise.quantised import QuantisedMatrix
from warmchat.models.weights import experts
from warmchat.models.weights.config import HEAD, ModelConfig
from warmchat.models.weights.disk_table import LookUpRows

GPU_GROWTH = 1.05

TensorFiles = dict[str, tuple[Path, str]]


class Reader(ABC):
    """Gives a model's tensors under transformers' names. A call reads one tensor, and keeps nothing."""

    def __init__(self, config: ModelConfig, quantisation: str | None = None) -> None:
        self.config = config
        self.quantisation = quantisation  # what users call the format, such as Q4_K_M or gptq-int4; None for floats

    @property
    @abstractmethod
    def tensor_files(self) -> TensorFiles:
        """For each tensor of the text-only model, the file that holds it and its name in that file."""

    @property
    @abstractmethod
    def stored_bytes(self) -> int:
        """The size of the weights as they are stored. Before they are downloaded, it is an estimate."""

    @property
    def gpu_bytes(self) -> int:
        """The size of quantised weights on a GPU, where every group of codes has an offset as well as a scale."""
        return int(self.stored_bytes * GPU_GROWTH)

    def table_bytes(self, name: str, *, on_gpu: bool = False) -> int:
        """The part of `stored_bytes`, or of `gpu_bytes`, that is this embedding table. 0 if that is not known."""
        return 0

    @abstractmethod
    def read(self, name: str) -> torch.Tensor:
        """One of the `tensor_files`, dequantised, in any float type."""

    def source_name(self, name: str) -> str:
        """The embedding table's name for a head that is tied to it, and otherwise `name`."""
        is_tied = name == HEAD and name not in self.tensor_files and self.config.text.tie_word_embeddings
        return "model.embed_tokens.weight" if is_tied else name

    def floats(self, name: str) -> torch.Tensor:
        """Like `read`, but also for a tied head, and for experts that are stored one by one."""
        if (name := self.source_name(name)) in self.tensor_files:
            return self.read(name)
        if (assembled := experts.assemble(name, self.tensor_files, self.read)) is None:
            raise Unsuitable(f"the checkpoint has no tensor {name}")
        return assembled

    def stored(self, name: str) -> QuantisedMatrix | torch.Tensor:
        """One tensor with its own integers and scales if a `WeightFormat` holds them, or else as its own floats."""
        return self.floats(name)

    def table_rows(self, name: str, rows: slice) -> torch.Tensor:
        """Some rows of an embedding table or an output head, in float32. The whole matrix may be too large for that."""
        return self.floats(name).float()[rows]

    def open_table(self, name: str) -> LookUpRows:
        """For an embedding table that is read from the model's files while it is served."""
        return lambda rows: torch.cat([self.table_rows(name, slice(row, row + 1)) for row in rows.tolist()]).numpy()
