"""What each family's file in `families/` says about its images."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoModel

from warmchat.errors import Unsuitable
from warmchat.runners.cpu.encoders.layers import EncoderLayer, Linear, Norm
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.interface import ImageInput


class TileLayout(NamedTuple):
    """A part of an image that the tower encodes by itself. Most families have one for the whole image."""

    label: str  # the text before its placeholders
    tokens: int
    columns: int = 0  # if RoPE is given each token's row and column


class ImageFamily(ABC):
    """It holds no weights."""

    model_types: ClassVar[tuple[str, ...]]  # of the whole models
    processor_class: ClassVar[str]  # in transformers; it must work without torchvision
    # Patterns, and what replaces them, that turn a stored tensor's name, less "model.", into that in `build_tower`.
    stored_names: ClassVar[Sequence[tuple[str, str]]] = ()
    layers_name: ClassVar[str | None] = None  # of the list of transformer layers among those modules

    marker: ClassVar[str]  # the token that a chat template writes for an image
    around_marker: ClassVar[tuple[str, str]] = ("", "")  # what it writes before and after that
    image_token: ClassVar[str]  # the token that the model's own input has at each of the image's positions
    closing: ClassVar[str] = ""  # the text after the last tile
    other_tokens: ClassVar[tuple[str, ...]] = ()  # those in the labels and the closing text

    # For a GGUF.
    projector_type: ClassVar[str | None] = None  # llama.cpp's name for the tower
    text_types: ClassVar[tuple[str, ...]] = ()  # the `model_type`s of the text models that it may go with

    def __init__(self, vision: Any, text: Any, settings: dict[str, Any], most_tokens: int | None) -> None:
        """`vision` and `text` are configs, and `settings` the processor's. `most_tokens` is `--image-tokens`."""
        self.vision, self.text, self.most_tokens = vision, text, most_tokens
        self.processor = getattr(transformers, self.processor_class).from_dict(settings)

    @classmethod
    def vision_config(cls, whole: Any) -> Any:
        """From a whole model's config."""
        return whole.vision_config

    @classmethod
    @abstractmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        """All the modules between an image's pixels and its embeddings, under transformers' names."""

    @classmethod
    def encoder_layer(cls, layer: Any, vision: Any) -> EncoderLayer:
        """Describe one of the layers for the fused kernels. By default it is SigLIP's."""
        attention = layer.self_attn
        return EncoderLayer(
            before_attention=Norm.of(layer.layer_norm1),
            qkv=tuple(map(Linear.of, (attention.q_proj, attention.k_proj, attention.v_proj))),
            head_size=attention.head_dim,
            scale=attention.head_dim**-0.5,
            output=Linear.of(attention.out_proj),
            before_mlp=Norm.of(layer.layer_norm2),
            up=Linear.of(layer.mlp.fc1),
            activation=vision.hidden_act,
            down=Linear.of(layer.mlp.fc2),
        )

    @classmethod
    def tapped_layers(cls, vision: Any) -> Sequence[int]:
        """The layers, besides the last, whose output the rest of the tower reads."""
        return ()

    @classmethod
    def most_patches(cls, vision: Any, most_tokens: int | None) -> int:
        """That the layers get at once. By default a tile has a fixed size."""
        return int(vision.image_size // vision.patch_size) ** 2

    @property
    def needs(self) -> tuple[ImageInput, ...]:
        """What a runner must honour."""
        return ()

    @abstractmethod
    def fewest_tokens(self, *, low_detail: bool) -> int:
        """No image takes fewer."""

    @abstractmethod
    def tiles(self, width: int, height: int, *, low_detail: bool) -> list[TileLayout]:
        """Raises `ValueError` for a shape that the processor refuses."""

    @abstractmethod
    def cut(self, image: Image, *, low_detail: bool) -> list[Any]:
        """What `embed` takes, for each tile."""

    @abstractmethod
    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        """An entry of `Segment.embeddings` for each of the tile's tokens. `like` has the tower's device and type."""

    @classmethod
    def read_projector(cls, projector: Projector, text: Any) -> tuple[Any, dict[str, Any]]:
        """The tower's config and the processor's settings."""
        raise Unsuitable("its tower cannot be read from GGUF")

    @classmethod
    def gguf_names(cls, name: str, projector: Projector) -> list[str]:
        """The tensors that one of the tower's is made from."""
        raise Unsuitable("its tower cannot be read from GGUF")

    @classmethod
    def from_gguf(cls, name: str, parts: list[Tensor]) -> Tensor:
        """Undo what the converter did to those tensors. The caller reshapes the result."""
        return parts[0]


def tower_from_config(config: Any) -> nn.Module:
    # SDPA never holds all the scores, which for a large image would take gigabytes.
    tower: nn.Module = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="sdpa")
    return tower
