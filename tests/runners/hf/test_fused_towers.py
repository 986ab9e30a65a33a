"""Vision towers on the fused kernels, against transformers' whole models in float32."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.support.image_models import ImageModel
from tests.support.vision import noise, save_tiny_vision_model
from warmchat.models.checkpoint import Checkpoint
from warmchat.runners.hf.vision import tower
from warmchat.runners.hf.vision.finding import open_vision, tower_bytes

# An MLP of 200 needs padding, as the published 4,304 does. Heads of 24 need it on AVX-512, and those of 12 everywhere.
SIZES = {"hidden_size": 192, "intermediate_size": 200}
GEMMA = SIZES | {"num_attention_heads": 8}
GEMMA_4 = SIZES | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 12}
TOWERS = {"qwen3_vl": SIZES | {"num_heads": 16}, "gemma3": GEMMA, "gemma4": GEMMA_4, "gemma4 with experts": GEMMA_4}
MOST_ERROR = 0.05  # as a share of the embeddings' length


@pytest.fixture(autouse=True)
def the_rest_in_float32(monkeypatch):
    monkeypatch.setattr(tower, "tower_dtype", lambda _: torch.float32)


def opened(folder, precision="int8"):
    runner = SimpleNamespace(device="cpu", precision=precision, image_inputs=("axes", "spans", "deepstack"))
    return open_vision(Checkpoint("tiny", folder), runner, None)


def error(rows, expected):
    return np.linalg.norm(rows - expected.numpy()) / np.linalg.norm(expected)


@pytest.mark.parametrize("family", TOWERS)
@torch.no_grad()
def test_a_tower_gives_the_whole_models_embeddings(tmp_path, family):
    model, vision = ImageModel(tmp_path, family, TOWERS[family]), opened(tmp_path)
    for image in (noise(70, 50), noise(20, 44, 1)):
        inputs = model.processor.image_processor([image], return_tensors="pt")
        given = [inputs[name] for name in ("pixel_values", "image_grid_thw", "image_position_ids") if name in inputs]
        output = model.model.model.get_image_features(*given, return_dict=True)
        expected = [output.pooler_output[0], *(each[0] for each in getattr(output, "deepstack_features", ()))]
        rows = vision.embed(*vision.family.cut(image, low_detail=False))
        assert 1e-4 < error(rows, torch.stack(expected, 1).squeeze(1)) < MOST_ERROR  # floats would be closer


@torch.no_grad()
def test_tiles_are_the_same_in_any_order_and_have_ids_and_a_size_of_their_own(tmp_path):
    model, processor = save_tiny_vision_model(tmp_path, tower_changes=GEMMA)
    vision, image = opened(tmp_path), noise(64, 16)
    tiles = vision.family.cut(image, low_detail=False)
    rows = np.stack([vision.embed(tile) for tile in tiles])
    pixels = processor(images=[image], text="<image>", return_tensors="pt").pixel_values
    assert 1e-4 < error(rows, model.model.get_image_features(pixels).pooler_output[0].view(rows.shape)) < MOST_ERROR
    assert (vision.embed(tiles[0]) == rows[0]).all()
    floats = opened(tmp_path, "float32")
    assert vision.identity != floats.identity and vision.size != floats.size
    assert floats.size == tower_bytes(Checkpoint("tiny", tmp_path), "float32", None)
