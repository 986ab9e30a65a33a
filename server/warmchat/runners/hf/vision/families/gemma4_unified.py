"""Gemma 4 12B: Gemma 4's images, but each token's pixels go through two matrices in place of a tower."""

import math
from typing import Any

from torch import Tensor, nn
from transformers import AutoConfig

from warmchat.runners.hf.vision.families.gemma4 import Gemma4
from warmchat.runners.hf.vision.names import renamed
from warmchat.runners.hf.vision.projector import Projector

GGUF_NAMES = {
    r"^embed_vision\.patch_ln": "v.patch_norm.",
    r"^embed_vision\.pos_norm": "v.patch_norm.3",
    r"^embed_vision\.patch_dense": "v.patch_embd",
    r"^embed_vision\.pos_embedding": "v.position_embd.weight",
    r"^embed_vision\.multimodal_embedder\.embedding_projection": "mm.input_projection",
}


class Gemma4Unified(Gemma4):
    model_types = ("gemma4_unified",)
    stored_names = (
        (r"^embed_vision\.embedding_projection", "embed_vision.multimodal_embedder.embedding_projection"),
        (r"^vision_embedder\.", "embed_vision."),
    )
    layers_name = None
    projector_type, text_types = "gemma4uv", ("gemma4_unified_text", "gemma4_text")

    def __init__(self, vision: Any, text: Any, settings: dict[str, Any], most_tokens: int | None) -> None:
        # Its own processor needs torchvision. That cuts small patches and joins those of each token, which gives what
        # Gemma 4's processor does with patches as large as a token.
        sides = {"patch_size": vision.model_patch_size, "pooling_kernel_size": 1}
        super().__init__(vision, text, settings | sides, most_tokens)

    @classmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        return nn.ModuleDict({"embed_vision": Gemma4UnifiedVisionEmbedder(vision, text)})

    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        rows: Tensor = tower.embed_vision(*(each.to(like.device) for each in tile), return_dict=True).pooler_output[0]
        return rows

    @classmethod
    def read_projector(cls, projector: Projector, text: Any) -> tuple[Any, dict[str, Any]]:
        _, positions, width = projector.shape("v.position_embd.weight")
        vision = AutoConfig.for_model(
            "gemma4_unified_vision",
            patch_size=math.isqrt(projector.size("v.patch_norm.1.weight") // 3),
            pooling_kernel_size=1,
            mm_embed_dim=width,
            output_proj_dims=width,
            mm_posemb_size=positions,
            rms_norm_eps=projector.get("attention.layer_norm_epsilon", 1e-6),
        )
        return vision, {}

    @classmethod
    def gguf_names(cls, name: str, projector: Projector) -> list[str]:
        return [renamed(name, GGUF_NAMES)]

    @classmethod
    def from_gguf(cls, name: str, parts: list[Tensor]) -> Tensor:
        if "patch_ln1" in name or name.endswith("patch_dense.weight"):  # the converter puts the colours first
            return parts[0].reshape(*parts[0].shape[:-1], 3, -1).mT
        return parts[0].transpose(0, 1) if name.endswith("pos_embedding") else parts[0]


FAMILY = Gemma4Unified
