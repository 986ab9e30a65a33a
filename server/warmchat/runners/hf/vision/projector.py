"""A GGUF's vision tower under llama.cpp's names, whether it is an mmproj file or part of an Ollama blob."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warmchat.models.weights.gguf.file import open_gguf
from warmchat.runners.hf.vision.names import renamed

# Ollama's converters leave some of transformers' names in a blob.
OLLAMA_NAMES = {
    r"^v\.patch_embed(ding)?\.": "v.patch_embd.",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm)\.": "v.post_ln.",
    r"^v\.merger\.linear_fc1\.": "mm.0.",
    r"^v\.merger\.linear_fc2\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(layer_)?norm([12])\.": r".ln\2.",
    r"\.attn_output\.": ".attn_out.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
}


class Projector:
    """Only its header is read when it is opened."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, open_gguf([path])
        self._stored = {renamed(name, OLLAMA_NAMES): name for name in self._file.tensors}

    @property
    def kind(self) -> str | None:
        """llama.cpp's name for the tower. A blob gives none."""
        kind: str | None = self.get("projector_type") or self._file.get("projector_type")
        return kind

    @property
    def depth(self) -> int:
        return len({match[1] for name in self._stored if (match := re.match(r"v\.blk\.(\d+)\.", name))})

    @property
    def heads(self) -> int:
        return int(self._file.require("vision.attention.head_count"))

    def get(self, key: str, default: Any = None) -> Any:
        """One of the tower's own values, such as `patch_size`. Ollama writes one that it lacks as 0, or as empty."""
        return self._file.get(f"vision.{key}") or default

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def shape(self, name: str) -> tuple[int, ...]:
        return self._file.shape(self._stored.get(name, name))

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def read(self, name: str) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(self._file.read_floats(self._stored[name])))

    def normalisation(self, mean: float, deviation: float) -> dict[str, Any]:
        """The processor's settings for it. The arguments are the family's usual values."""
        return {"image_mean": self.get("image_mean", [mean] * 3), "image_std": self.get("image_std", [deviation] * 3)}
