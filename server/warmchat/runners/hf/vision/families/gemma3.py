"""Gemma 3: SigLIP sees the image squeezed into a square, and its tokens attend to one another in both directions."""

import copy
import math
from typing import Any

from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig

from warmchat.runners.hf.vision.family import ImageFamily, TileLayout, tower_from_config
from warmchat.runners.hf.vision.names import renamed
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.interface import ImageInput

START, END = "<start_of_image>", "<end_of_image>"
POOLED_SIDE = 4  # patches on each side of a token, for a projector that does not say
GGUF_NAMES = {
    r"^vision_tower\.embeddings\.(patch|position)_embedding": r"v.\1_embd",
    r"^vision_tower\.post_layernorm": "v.post_ln",
    r"^vision_tower\.encoder\.layers": "v.blk",
    r"\.layer_norm": ".ln",
    r"\.self_attn\.(\w+)_proj": r".attn_\1",
    r"^multi_modal_projector\.mm_": "mm.",
    r"_weight$": ".weight",
}


class Gemma3(ImageFamily):
    model_types = ("gemma3",)
    processor_class = "Gemma3ImageProcessorPil"
    stored_names = ((r"^vision_tower\.vision_model\.", "vision_tower."),)
    layers_name = "vision_tower.encoder.layers"
    marker, image_token = START, "<image_soft_token>"
    closing, other_tokens = f"{END}\n\n", (END,)
    projector_type, text_types = "gemma3", ("gemma3_text",)

    @classmethod
    def vision_config(cls, whole: Any) -> Any:
        vision = copy.deepcopy(whole.vision_config)
        vision.tokens_per_image, vision.vision_use_head = whole.mm_tokens_per_image, False
        return vision

    @classmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        from transformers import Gemma3Config
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        whole = Gemma3Config(vision_config=vision, text_config=text, mm_tokens_per_image=vision.tokens_per_image)
        projector = Gemma3MultiModalProjector(whole)
        return nn.ModuleDict({"vision_tower": tower_from_config(vision), "multi_modal_projector": projector})

    @property
    def needs(self) -> tuple[ImageInput, ...]:
        return ("spans",)

    def fewest_tokens(self, *, low_detail: bool) -> int:
        return int(self.vision.tokens_per_image)

    def tiles(self, width: int, height: int, *, low_detail: bool) -> list[TileLayout]:
        return [TileLayout(f"\n\n{START}", self.vision.tokens_per_image)]

    def cut(self, image: Image, *, low_detail: bool) -> list[Any]:
        # Gemma3Processor too leaves out the crops, unless its caller asks for them.
        return [self.processor([image], do_pan_and_scan=False, return_tensors="pt").pixel_values]

    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        rows: Tensor = tower.multi_modal_projector(tower.vision_tower(tile.to(like)).last_hidden_state)[0]
        return rows

    @classmethod
    def read_projector(cls, projector: Projector, text: Any) -> tuple[Any, dict[str, Any]]:
        positions, width = projector.shape("v.position_embd.weight")
        patch, patches = projector.shape("v.patch_embd.weight")[-1], math.isqrt(positions)
        vision = AutoConfig.for_model(
            "siglip_vision_model",
            num_hidden_layers=projector.depth,
            hidden_size=width,
            intermediate_size=projector.size("v.blk.0.ffn_up.weight") // width,
            num_attention_heads=projector.heads,
            image_size=patches * patch,
            patch_size=patch,
            layer_norm_eps=projector.get("attention.layer_norm_epsilon", 1e-6),
        )
        vision.tokens_per_image = (patches // projector.get("projector.scale_factor", POOLED_SIDE)) ** 2
        vision.vision_use_head = False
        size = {"height": vision.image_size, "width": vision.image_size}
        return vision, {"size": size} | projector.normalisation(0.5, 0.5)

    @classmethod
    def gguf_names(cls, name: str, projector: Projector) -> list[str]:
        # The first published projectors have the MLP's two names the wrong way round.
        outputs, inputs = projector.shape("v.blk.0.ffn_up.weight")
        first, second = (".ffn_down", ".ffn_up") if outputs < inputs else (".ffn_up", ".ffn_down")
        return [renamed(name, GGUF_NAMES).replace(".mlp.fc1", first).replace(".mlp.fc2", second)]

    @classmethod
    def from_gguf(cls, name: str, parts: list[Tensor]) -> Tensor:
        return parts[0] - 1 if "soft_emb_norm" in name else parts[0]


FAMILY = Gemma3
