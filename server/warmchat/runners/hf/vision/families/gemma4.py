"""Gemma 4: an image keeps its shape, and is scaled to a budget of tokens. The larger models attend both ways in it."""

from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig

from warmchat.runners.cpu.encoders.layers import EncoderLayer, Linear, Norm
from warmchat.runners.hf.vision.family import ImageFamily, TileLayout, tower_from_config
from warmchat.runners.hf.vision.names import renamed
from warmchat.runners.hf.vision.projector import Projector
from warmchat.runners.interface import ImageInput

START, END = "<|image>", "<image|>"
BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that the processor takes
USUAL_BUDGET = 280  # of the published processors
POOLED_SIDE = 3  # patches on each side of a token, for a projector that does not say
GGUF_NAMES = {
    r"^vision_tower\.patch_embedder\.input_proj": "v.patch_embd",
    r"^vision_tower\.patch_embedder\.position_embedding_table": "v.position_embd.weight",
    r"^vision_tower\.encoder\.layers": "v.blk",
    r"^vision_tower": "v",
    r"^embed_vision\.embedding_projection": "mm.input_projection",
    r"\.linear\.": ".",
    r"\.self_attn\.o_proj": ".attn_out",
    r"\.self_attn\.(\w+?)(_proj)?\.": r".attn_\1.",
    r"\.mlp\.(\w+)_proj": r".ffn_\1",
    r"\.input_layernorm": ".ln1",
    r"\.post_attention_layernorm": ".attn_post_norm",
    r"\.pre_feedforward_layernorm": ".ln2",
    r"\.post_feedforward_layernorm": ".ffn_post_norm",
}


class Gemma4(ImageFamily):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    processor_class = "Gemma4ImageProcessorPil"
    layers_name: ClassVar[str | None] = "vision_tower.encoder.layers"
    marker = image_token = "<|image|>"
    closing, other_tokens = END, (START, END)
    projector_type = "gemma4v"
    text_types: ClassVar[tuple[str, ...]] = ("gemma4_text",)

    @classmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        embedder = Gemma4MultimodalEmbedder(vision, text)
        return nn.ModuleDict({"vision_tower": tower_from_config(vision), "embed_vision": embedder})

    @classmethod
    def encoder_layer(cls, layer: Any, vision: Any) -> EncoderLayer:
        attention, mlp = layer.self_attn, layer.mlp
        return EncoderLayer(
            before_attention=_rms_norm(layer.input_layernorm),
            qkv=tuple(map(_clipped_linear, (attention.q_proj, attention.k_proj, attention.v_proj))),
            head_size=attention.head_dim,
            scale=attention.scaling,
            head_norms=(_rms_norm(attention.q_norm), _rms_norm(attention.k_norm)),
            # Each of the two axes has half of a head, and pairs the halves of that.
            rope_order=np.arange(attention.head_dim).reshape(2, 2, -1).swapaxes(0, 1).flatten().tolist(),
            output=_clipped_linear(attention.o_proj),
            after_attention=_rms_norm(layer.post_attention_layernorm),
            before_mlp=_rms_norm(layer.pre_feedforward_layernorm),
            gate=_clipped_linear(mlp.gate_proj),
            up=_clipped_linear(mlp.up_proj),
            activation=vision.hidden_activation,
            down=_clipped_linear(mlp.down_proj),
            after_mlp=_rms_norm(layer.post_feedforward_layernorm),
        )

    @classmethod
    def most_patches(cls, vision: Any, most_tokens: int | None) -> int:
        return int(_budget_within(most_tokens or USUAL_BUDGET) * vision.pooling_kernel_size**2)

    @property
    def needs(self) -> tuple[ImageInput, ...]:
        return ("spans",) if self.text.use_bidirectional_attention == "vision" else ()

    def fewest_tokens(self, *, low_detail: bool) -> int:
        return self._budget(low_detail) // 4  # rounding each side down to whole tokens loses less than half of it

    def tiles(self, width: int, height: int, *, low_detail: bool) -> list[TileLayout]:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        side = self.processor.patch_size * self.processor.pooling_kernel_size
        height, width = get_aspect_ratio_preserving_size(height, width, side, self._budget(low_detail), 1)
        return [TileLayout(START, height * width // side**2)]

    def cut(self, image: Image, *, low_detail: bool) -> list[Any]:
        inputs = self.processor([image], max_soft_tokens=self._budget(low_detail), do_resize=True, return_tensors="pt")
        is_real = inputs.image_position_ids[0, :, 0] >= 0  # the rest is padding, which only a batch needs
        return [(inputs.pixel_values[:, is_real], inputs.image_position_ids[:, is_real])]

    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        patches, positions = (each.to(like.device) for each in tile)
        rows: Tensor = tower.embed_vision(tower.vision_tower(patches, positions).last_hidden_state)
        return rows

    def _budget(self, low_detail: bool) -> int:
        return _budget_within(0 if low_detail else self.most_tokens or self.processor.max_soft_tokens)

    @classmethod
    def read_projector(cls, projector: Projector, text: Any) -> tuple[Any, dict[str, Any]]:
        _, positions, width = projector.shape("v.position_embd.weight")
        head_size = projector.size("v.blk.0.attn_q_norm.weight")
        sides = {
            "patch_size": projector.shape("v.patch_embd.weight")[-1],
            "pooling_kernel_size": projector.get("projector.scale_factor", POOLED_SIDE),
        }
        vision = AutoConfig.for_model(
            "gemma4_vision",
            num_hidden_layers=projector.depth,
            hidden_size=width,
            intermediate_size=projector.shape("v.blk.0.ffn_up.weight")[0],
            num_attention_heads=projector.heads,
            num_key_value_heads=projector.shape("v.blk.0.attn_k.weight")[0] // head_size,
            head_dim=head_size,
            position_embedding_size=positions,
            rms_norm_eps=projector.get("attention.layer_norm_epsilon", 1e-6),
            use_clipped_linears="v.blk.0.attn_q.input_min" in projector or "v.clamp_data" in projector,
            standardize="v.std_bias" in projector,
            **sides,
        )
        return vision, sides

    @classmethod
    def gguf_names(cls, name: str, projector: Projector) -> list[str]:
        return [renamed(name, GGUF_NAMES)]

    @classmethod
    def from_gguf(cls, name: str, parts: list[Tensor]) -> Tensor:
        # The converter makes a convolution of the patches' matrix, with the colours first.
        return parts[0].permute(0, 2, 3, 1) if "patch_embedder.input_proj" in name else parts[0]


def _budget_within(most: int) -> int:
    return max((budget for budget in BUDGETS if budget <= most), default=BUDGETS[0])


def _rms_norm(module: Any) -> Norm:
    return Norm(module.weight, None, module.variance_epsilon)


def _clipped_linear(module: Any) -> Linear:
    if not module.use_clipped_linears:
        return Linear.of(module.linear)
    bounds = (module.input_min, module.input_max), (module.output_min, module.output_max)
    return Linear(module.linear.weight, None, *bounds)


FAMILY = Gemma4
