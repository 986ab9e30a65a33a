import json
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import open_runner
from tests.support.vision import TILE, TILE_ROWS, noise, save_tiny_vision_model, saved, url_of
from warmchat.errors import Unsuitable
from warmchat.models.checkpoint import Checkpoint
from warmchat.prompt.multimodal import images as images_module
from warmchat.prompt.multimodal.images import ImageEncoder
from warmchat.runners.hf.vision.families.idefics3 import Idefics3
from warmchat.runners.hf.vision.finding import open_vision
from warmchat.runners.hf.vision.tower import Vision
from warmchat.runners.interface import Segment
from warmchat.runners.probe import QUANTISED_TOLERANCE, TOLERANCE, relative_errors


def open_encoder(folder, processor, precision="float32"):
    vision = open_vision(Checkpoint("tiny", folder), SimpleNamespace(device="cpu", precision=precision), None)
    return ImageEncoder(vision, processor.tokenizer, len(processor.tokenizer), 1_000_000)


def embeddings_of(prompt_image):
    return np.stack([each.block.rows().result()[each.row] for each in prompt_image.placeholders.values()])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return folder, *save_tiny_vision_model(folder)


@pytest.fixture
def encoder(tiny):
    folder, _, processor = tiny
    encoder = open_encoder(folder, processor)
    yield encoder
    encoder.close()


@pytest.mark.parametrize("low_detail", [False, True])
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (32, 20), (33, 33), (40, 90), (700, 500), (1, 900), (900, 3)])
def test_text_and_rows_are_the_processors(tiny, encoder, size, low_detail):
    _, model, processor = tiny
    image, settings = noise(*size), {"size": {"longest_edge": TILE}} if low_detail else {}
    prompt_image = encoder.open(url := url_of(saved(image)), low_detail=low_detail)
    inputs = processor(images=[image], text="<image>", return_tensors="pt", **settings)
    count = encoder.count_tokens(url, low_detail=low_detail)
    assert encoder.fewest_tokens(low_detail=low_detail) <= count == len(prompt_image.placeholders)
    assert prompt_image.text == processor.decode(inputs.input_ids[0])
    with torch.no_grad():
        expected = model.model.get_image_features(inputs.pixel_values).pooler_output[0]
    np.testing.assert_allclose(embeddings_of(prompt_image), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "tied", "precision", "name", "limit"),
    [
        ("idefics3", True, "auto", "fused", QUANTISED_TOLERANCE),
        ("smolvlm", False, "float32", "packed", TOLERANCE["float32"]),
        ("smolvlm", True, "float32", "packed", TOLERANCE["float32"]),
    ],
)
def test_the_text_model_gets_a_fast_runner_and_sees_the_image(tmp_path, family, tied, precision, name, limit):
    model, processor = save_tiny_vision_model(tmp_path, family, tie_word_embeddings=tied)
    runner, image = open_runner(tmp_path, precision, threads=1), noise(30, 30)
    assert runner.name == name
    inputs = processor(images=[image], text="<image>hello", size={"longest_edge": 32}, return_tensors="pt")
    tokens = inputs.input_ids[0].tolist()
    encoder = open_encoder(tmp_path, processor, runner.precision)
    places = [index for index, token in enumerate(tokens) if token == processor.image_token_id]
    embeddings = dict(zip(places, embeddings_of(encoder.open(url_of(saved(image)), low_detail=True)), strict=True))
    runner.open_cache(1 << 20)
    logits = runner.submit([Segment(tokens, 0, [0], logits=len(tokens), embeddings=embeddings)]).collect()
    with torch.no_grad():
        assert np.median(relative_errors(logits, model(**inputs).logits[0].numpy())) < limit
    runner.close()
    encoder.close()


def test_a_tile_is_encoded_only_when_asked_for_and_then_cached(encoder, monkeypatch):
    encoded, embed = [], Vision.embed
    monkeypatch.setattr(Vision, "embed", lambda self, tile: encoded.append(1) or embed(self, tile))
    monkeypatch.setattr(images_module, "MAX_CACHED_TOKENS", 4 * TILE_ROWS)
    url = url_of(saved(noise(64, 16)))
    first, second = encoder.open(url), encoder.open(url)
    assert list(first.placeholders) == list(second.placeholders)
    assert len(first.placeholders) == 4 * TILE_ROWS
    next(iter(first.placeholders.values())).block.rows().result()
    assert len(encoded) == 1
    for prompt_image, total in ((first, 4), (first, 4), (second, 8), (first, 12)):
        embeddings_of(prompt_image)
        assert len(encoded) == total


def test_the_encoder_keeps_nothing_of_an_image_that_no_prompt_has(encoder, monkeypatch):
    held, cut = [], Idefics3.cut

    def note_tiles(*arguments, **options):
        tiles = cut(*arguments, **options)
        held.extend(weakref.ref(tile) for tile in tiles)
        return tiles

    monkeypatch.setattr(Idefics3, "cut", note_tiles)
    prompt_image = encoder.open(url_of(saved(noise(64, 16))))
    held.append(weakref.ref(next(iter(prompt_image.placeholders.values())).block.rows().result()))
    assert len(held) == 5 and all(each() is not None for each in held)
    del prompt_image
    encoder._worker.submit(int).result()  # so that the worker has let go of its arguments
    assert all(each() is None for each in held)


def test_a_low_detail_image_is_one_tile_with_ids_of_its_own(encoder):
    url = url_of(saved(noise(300, 200)))
    whole, small = encoder.open(url), encoder.open(url, low_detail=True)
    assert len(whole.placeholders) > len(embeddings_of(small)) == TILE_ROWS
    assert whole.placeholders.keys().isdisjoint(small.placeholders)


def test_a_tile_that_failed_is_tried_again(encoder, monkeypatch):
    prompt_image = encoder.open(url_of(saved(noise(8, 8))), low_detail=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Vision, "embed", lambda *_: 1 / 0)
        embeddings_of(prompt_image)
    assert len(embeddings_of(prompt_image)) == TILE_ROWS


def test_ids_change_with_the_image_and_with_its_preprocessing(tmp_path, encoder):
    _, processor = save_tiny_vision_model(tmp_path)
    config = json.loads((tmp_path / "processor_config.json").read_text())
    config["image_processor"]["image_mean"] = [0.4] * 3
    (tmp_path / "processor_config.json").write_text(json.dumps(config))
    one, other = (url_of(saved(noise(8, 8, seed))) for seed in (1, 2))
    opened = [encoder.open(one), encoder.open(other), open_encoder(tmp_path, processor).open(one)]
    assert len({number for prompt_image in opened for number in prompt_image.placeholders}) == 3 * 10 * TILE_ROWS


def test_a_checkpoint_that_lacks_part_of_its_tower_takes_no_images(tmp_path):
    _, processor = save_tiny_vision_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.vision_model.post_layernorm.bias"]
    save_file({name: tensor.clone() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    with pytest.raises(Unsuitable, match=r"lack the vision tower.*post_layernorm\.bias"):
        open_encoder(tmp_path, processor)
