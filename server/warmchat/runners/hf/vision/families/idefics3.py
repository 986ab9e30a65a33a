"""Idefics3 and SmolVLM: an image is cut into tiles, and one more tile shows all of it."""

import copy
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor, nn
from transformers import AutoConfig

from warmchat.runners.hf.vision.family import ImageFamily, TileLayout, tower_from_config

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"
THINNEST = (1 << 16, 1)  # an image of this shape has the fewest tiles


class Idefics3(ImageFamily):
    model_types = ("idefics3", "smolvlm")
    processor_class = "Idefics3ImageProcessorPil"  # SmolVLM's is a copy of it
    layers_name = "vision_model.encoder.layers"
    marker = image_token = "<image>"
    closing, other_tokens = AROUND, (AROUND,)

    @classmethod
    def vision_config(cls, whole: Any) -> Any:
        vision = copy.deepcopy(whole.vision_config)
        vision.scale_factor = whole.scale_factor
        return vision

    @classmethod
    def build_tower(cls, vision: Any, text: Any) -> nn.ModuleDict:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        whole = AutoConfig.for_model(
            "idefics3", vision_config=vision, text_config=text, scale_factor=vision.scale_factor
        )
        return nn.ModuleDict({"vision_model": tower_from_config(vision), "connector": Idefics3Connector(whole)})

    def fewest_tokens(self, *, low_detail: bool) -> int:
        return sum(tile.tokens for tile in self.tiles(*THINNEST, low_detail=low_detail))

    def tiles(self, width: int, height: int, *, low_detail: bool) -> list[TileLayout]:
        _, rows, columns = self.processor.get_number_of_image_patches(height, width, {"size": self._size(low_detail)})
        labels = []
        for row, column in np.ndindex(rows, columns):
            new_line = "\n" if row and not column else ""
            labels.append(f"{new_line}{AROUND}<row_{row + 1}_col_{column + 1}>")
        labels.append(f"\n\n{AROUND}{WHOLE}" if labels else f"{AROUND}{WHOLE}")
        side = self.processor.max_image_size["longest_edge"] // self.vision.patch_size // self.vision.scale_factor
        return [TileLayout(label, side**2) for label in labels]

    def cut(self, image: Image, *, low_detail: bool) -> list[Any]:
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        return list(self.processor([[image]], size=self._size(low_detail), do_resize=True, **as_bytes).pixel_values[0])

    def embed(self, tower: Any, tile: Any, like: Tensor) -> Tensor:
        as_it_is = {"do_resize": False, "do_image_splitting": False, "input_data_format": "channels_first"}
        values = self.processor([[tile]], return_tensors="pt", **as_it_is).pixel_values[0]
        rows: Tensor = tower.connector(tower.vision_model(values.to(like)).last_hidden_state)[0]
        return rows

    def _size(self, low_detail: bool) -> dict[str, int]:
        """The processor scales every image to this size, up as well as down, as it did for the model's training."""
        return {"longest_edge": (self.processor.max_image_size if low_detail else self.processor.size)["longest_edge"]}


FAMILY = Idefics3
