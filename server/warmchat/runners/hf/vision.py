"""The vision half of an Idefics3 or SmolVLM checkpoint: it cuts an image into tiles, and embeds one at a time."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from transformers import AutoModel, Idefics3ImageProcessorPil

from warmchat.errors import StartupError, Unsuitable, first_line
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.hf.torch_model import device_errors

Pixels = NDArray[np.uint8]  # one tile, channels first

AROUND, WHOLE = "<fake_token_around_image>", "<global-img>"


def _tower_dtype(precision: str) -> torch.dtype:
    if precision in ("float32", "bfloat16", "float16"):
        dtype: torch.dtype = getattr(torch, precision)
        return dtype
    # bfloat16 takes half the time on a CPU that has instructions for it, and far longer on any other.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def _load_parts(checkpoint: Checkpoint, device: str, dtype: torch.dtype) -> tuple[Any, Any]:
    with torch.device("meta"):
        model = AutoModel.from_config(copy.deepcopy(checkpoint.whole_config))
    for prefix in ("vision_model", "connector"):
        part = getattr(model, prefix).eval()
        weights = {name: checkpoint.tensor(f"model.{prefix}.{name}").to(device, dtype) for name in part.state_dict()}
        part.load_state_dict(weights, assign=True)
    return model.vision_model, model.connector


class Vision:
    closing = AROUND  # the text after the last tile

    def __init__(self, checkpoint: Checkpoint, device: str, precision: str) -> None:
        config = checkpoint.whole_config
        self._device, self._dtype = device, _tower_dtype(precision)
        try:
            # SmolVLM's image processor is a copy of this one.
            self._processor: Any = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
            self._tower, self._connector = _load_parts(checkpoint, device, self._dtype)
        except (OSError, ValueError, RuntimeError, Unsuitable) as error:
            raise StartupError(f"cannot load the vision tower of {checkpoint.name}: {first_line(error)}") from error
        self.side: int = self._processor.max_image_size["longest_edge"]
        self.token: int = config.image_token_id
        self.tokens_per_tile: int = (self.side // config.vision_config.patch_size // config.scale_factor) ** 2
        self.preprocessing = (
            f"{self._dtype} {self._processor.to_json_string()}"  # with the weights, what decides the rows
        )

    def _size(self, low_detail: bool) -> dict[str, int]:
        """The processor scales every image to this size, up as well as down, as it did for the model's training."""
        return {"longest_edge": self.side if low_detail else self._processor.size["longest_edge"]}

    def tile_labels(self, width: int, height: int, *, low_detail: bool) -> list[str]:
        """The text before each tile's placeholders. The last tile is the whole image."""
        setting = {"size": self._size(low_detail)}
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, setting)
        labels = []
        for row, column in np.ndindex(rows, columns):
            new_line = "\n" if row and not column else ""
            labels.append(f"{new_line}{AROUND}<row_{row + 1}_col_{column + 1}>")
        return [*labels, f"\n\n{AROUND}{WHOLE}" if labels else f"{AROUND}{WHOLE}"]

    def cut(self, image: Image, *, low_detail: bool) -> list[Pixels]:
        as_bytes = {"do_rescale": False, "do_normalize": False, "do_pad": False}
        tiles = self._processor([[image]], size=self._size(low_detail), do_resize=True, **as_bytes)
        return list(tiles["pixel_values"][0])

    @torch.inference_mode()
    def embed(self, tile: Pixels) -> NDArray[np.float32]:
        as_it_is = {"do_resize": False, "do_image_splitting": False, "input_data_format": "channels_first"}
        values = self._processor([[tile]], return_tensors="pt", **as_it_is)["pixel_values"][0]
        with device_errors(self._device):
            patches = self._tower(values.to(self._device, self._dtype)).last_hidden_state
            rows: NDArray[np.float32] = self._connector(patches)[0].float().cpu().numpy()
        return rows
