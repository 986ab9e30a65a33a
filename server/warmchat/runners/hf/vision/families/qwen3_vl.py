"""Qwen3-VL, Qwen3.5 and Qwen4: an image keeps its shape and size, and RoPE is given each token's row and column."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig

from warmchat.runners.cpu.encoders.layers import EncoderLayer, Linear, Norm
from warmchat.runners.hf.vision.family import ImageFamily, TileLayout, tower_from_config
from warmchat.runners.hf.vision.names import renamed
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.interface import ImageInput

# The processors allow 16,384 tokens, and the tower's attention grows with their square. A 1080p screen takes 2,040.
USUAL_TOKENS, LOW_DETAIL_TOKENS = 2048, 256
PUBLISHED_PIXELS = 256 * 256, 4096 * 4096  # the fewest and the most, for a projector that does not say
GGUF_NAMES = {
    r"^visual\.patch_embed\.proj": "v.patch_embd",
    r"^visual\.pos_embed": "v.position_embd",
    r"^visual\.merger\.norm": "v.post_ln",
    r"^visual\.merger\.linear_fc1": "mm.0",
    r"^visual\.merger\.linear_fc2": "mm.2",
    r"^visual\.blocks": "v.blk",
    r"\.norm([12])": r".ln\1",
    r"\.attn\.qkv": ".attn_qkv",
    r"\.attn\.proj": ".attn_out",
    r"\.mlp\.linear_fc1": ".ffn_up",
    r"\.mlp\.linear_fc2": ".ffn_down",
    r"\.linear_fc": ".fc",
}


class Qwen3VL(ImageFamily):
    model_types = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
    processor_class = "Qwen2VLImageProcessorPil"
    layers_name = "visual.blocks"
    marker = image_token = "<|image_pad|>"
    around_marker = other_tokens = ("<|vision_start|>", "<|vision_end|>")
    projector_type, text_types = "qwen3vl_merger", tuple(f"{name}_text" for name in model_types)

    @classmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        return nn.ModuleDict({"visual": tower_from_config(vision)})

    @classmethod
    def encoder_layer(cls, layer: Any, vision: Any) -> EncoderLayer:
        attention = layer.attn
        return EncoderLayer(
            before_attention=Norm.of(layer.norm1),
            qkv=tuple(map(Linear, attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3))),
            head_size=attention.head_dim,
            scale=attention.scaling,
            rope_order=list(range(attention.head_dim)),
            output=Linear.of(attention.proj),
            before_mlp=Norm.of(layer.norm2),
            up=Linear.of(layer.mlp.linear_fc1),
            activation=vision.hidden_act,
            down=Linear.of(layer.mlp.linear_fc2),
        )

    @classmethod
    def tapped_layers(cls, vision: Any) -> Sequence[int]:
        return getattr(vision, "deepstack_visual_indexes", None) or ()

    @classmethod
    def most_patches(cls, vision: Any, most_tokens: int | None) -> int:
        return int((most_tokens or USUAL_TOKENS) * vision.spatial_merge_size**2)

    @property
    def needs(self) -> tuple[ImageInput, ...]:
        return ("axes", "deepstack") if self.tapped_layers(self.vision) else ("axes",)

    def fewest_tokens(self, *, low_detail: bool) -> int:
        return 1

    def tiles(self, width: int, height: int, *, low_detail: bool) -> list[TileLayout]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self._token_side, self._size(low_detail)
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        return [TileLayout("", height * width // side**2, width // side)]

    def cut(self, image: Image, *, low_detail: bool) -> list[Any]:
        return [self.processor([image], size=self._size(low_detail), do_resize=True, return_tensors="pt")]

    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        output = tower.visual(tile.pixel_values.to(like), tile.image_grid_thw.to(like.device))
        deepstack = getattr(output, "deepstack_features", None)
        rows: Tensor = torch.stack([output.pooler_output, *deepstack], dim=1) if deepstack else output.pooler_output
        return rows

    @property
    def _token_side(self) -> int:
        """In pixels."""
        return int(self.processor.patch_size * self.processor.merge_size)

    def _size(self, low_detail: bool) -> dict[str, int]:
        """The fewest and the most pixels, under the processor's names for them."""
        tokens = self.most_tokens or USUAL_TOKENS
        tokens = min(tokens, LOW_DETAIL_TOKENS) if low_detail else tokens
        most = min(self.processor.size["longest_edge"], tokens * self._token_side**2)
        return {"shortest_edge": min(self.processor.size["shortest_edge"], most), "longest_edge": most}

    @classmethod
    def read_projector(cls, projector: Projector, text: Any) -> tuple[Any, dict[str, Any]]:
        positions, width = projector.shape("v.position_embd.weight")
        patch, merge = projector.shape("v.patch_embd.weight")[-1], projector.get("spatial_merge_size", 2)
        # The later families' towers are Qwen3-VL's, less its deepstack.
        vision = AutoConfig.for_model(
            "qwen3_vl_vision",
            depth=projector.depth,
            hidden_size=width,
            intermediate_size=projector.size("v.blk.0.ffn_up.bias"),
            num_heads=projector.heads,
            patch_size=patch,
            spatial_merge_size=merge,
            out_hidden_size=text.hidden_size,
            num_position_embeddings=positions,
            deepstack_visual_indexes=_deepstack_layers(projector),
        )
        fewest, most = PUBLISHED_PIXELS
        size = {
            "shortest_edge": projector.get("image_min_pixels", projector.get("shortest_edge", fewest)),
            "longest_edge": projector.get("image_max_pixels", projector.get("longest_edge", most)),
        }
        return vision, {"patch_size": patch, "merge_size": merge, "size": size} | projector.normalisation(0.5, 0.5)

    @classmethod
    def gguf_names(cls, name: str, projector: Projector) -> list[str]:
        name = renamed(name, GGUF_NAMES)
        if match := re.fullmatch(r"visual\.deepstack_merger_list\.(\d+)\.(.+)", name):
            # llama.cpp numbers each by the layer that it follows, and Ollama's blobs number them from 0.
            in_blob = f"v.deepstack_merger.{match[1]}.{match[2]}"
            layer = _deepstack_layers(projector)[int(match[1])]
            return [in_blob if in_blob in projector else f"v.deepstack.{layer}.{match[2]}"]
        if ".attn_qkv." in name and name not in projector:
            return [name.replace("qkv", part) for part in "qkv"]
        return [name, f"{name}.1"] if f"{name}.1" in projector else [name]

    @classmethod
    def from_gguf(cls, name: str, parts: list[Tensor]) -> Tensor:
        # llama.cpp stores the patches' weights as one tensor for each of a video's two frames.
        return torch.stack(parts, dim=2) if "patch_embed" in name and len(parts) > 1 else torch.cat(parts)


def _deepstack_layers(projector: Projector) -> list[int]:
    flagged = [layer for layer, is_set in enumerate(projector.get("is_deepstack_layers", ())) if is_set]
    return flagged or list(projector.get("deepstack_visual_indexes", ()))


FAMILY = Qwen3VL
