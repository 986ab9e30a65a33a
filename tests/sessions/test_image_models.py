"""The families whose images need more than embeddings, through a real server."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support.image_models import ImageModel, content_of
from tests.support.loading import load
from tests.support.vision import counted, noise, scores
from tests.support.wire import Wire
from warmchat.runners.cpu.runner import FusedRunner
from warmchat.runners.hf.vision.sources import FolderTower
from warmchat.runners.hf.vision.tower import Vision
from warmchat.serving.load.loading import load_model

SCORED = {"max_tokens": 4, "options": {"temperature": 0, "logprobs": 0, "min_tokens": 4}}
QUESTION = content_of(["look at", noise(90, 37), "what is it"])


@pytest.fixture
def start(start_server, tmp_path):
    async def start(**changes):
        server = await start_server(load=load_model, model=str(tmp_path / "model"), device="cpu", threads=1, **changes)
        await server.backend.loading
        return server

    return start


@pytest.mark.parametrize(("family", "words"), [("qwen3_5", 4), ("gemma3", 0)])
async def test_an_image_stays_warm_after_an_edit_and_a_restart_and_only_it_loads_the_tower(
    start, tmp_path, monkeypatch, family, words
):
    model, texts = ImageModel(tmp_path / "model", family), ["red " * words, noise(90, 37), "what is it"]
    question, tokens = content_of(texts), model.inputs([texts]).input_ids[0]
    image_end = (tokens == model.model.config.image_token_id).nonzero().max() + 1
    assert 0 < image_end % 32 <= 8, image_end  # a page that is too short to be worth a file, if it were text
    reads, encoded = counted(monkeypatch, FolderTower, "read"), counted(monkeypatch, Vision, "embed")
    wire = await Wire.open(server := await start(disk_cache="64MB"))
    assert server.generator.model.runner.name == "fused" and server.generator.model.facts().images
    await wire.turn("hello", max_tokens=1)
    assert not reads
    first = await wire.turn(question, parent="root", **SCORED)
    expected = scores(wire, first)
    await wire.turn("and more", max_tokens=1)
    await wire.turn([*question[:2], *content_of(["now"])], parent="root", max_tokens=1)
    assert reads and len(encoded) == 1

    await server.stop()
    reads.clear()
    wire = await Wire.open(await start(disk_cache="64MB"))
    await wire.turn([*question[:2], *content_of(["more"])], parent="root", max_tokens=1)
    again = await wire.turn(question, parent="root", **SCORED)
    assert not reads
    assert scores(wire, again) == expected and len(expected) == 4


async def test_a_model_without_its_processor_serves_text_and_says_why_it_refuses_images(start, tmp_path):
    ImageModel(tmp_path / "model", "qwen3_vl")
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    wire = await Wire.open(await start())
    refusal = await wire.refused(QUESTION)
    assert refusal["code"] == "unsupported" and "lack preprocessor_config.json" in refusal["message"]
    assert (await wire.turn("hello", **SCORED))["reason"] == "length"


async def test_the_logits_of_a_prompt_with_a_span_are_refused(start, tmp_path):
    ImageModel(tmp_path / "model", "gemma3")
    wire = await Wire.open(await start(), binary=True)
    assert "in one step" in (await wire.refused(QUESTION, options={"prompt_logits": True}))["message"]


def test_images_are_off_with_the_cause(tmp_path, monkeypatch):
    folder = ImageModel(tmp_path / "model", "qwen3_vl").folder

    def note(**changes):
        model = load(folder, tmp_path / "cache", precision="auto", **changes)
        assert model.facts().images == model.notes["images"].startswith("on")
        return model.notes["images"]

    assert note().startswith("on: the first one loads the vision tower")
    assert note(image_tokens=0) == "off: --image-tokens is 0"
    with monkeypatch.context() as patch:
        patch.setattr(FolderTower, "size", lambda *_, **__: 1 << 50)
        assert note().startswith("off: its vision tower needs")
    with monkeypatch.context() as patch:
        patch.setattr(FusedRunner, "image_inputs", ("axes",))
        assert note() == "off: they need embeddings for several layers, which the fused runner on cpu lacks"
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: each.clone() for name, each in weights.items() if "visual" not in name}, folder / "model.safetensors"
    )
    assert note().startswith("off: its weights lack the vision tower's visual.")
