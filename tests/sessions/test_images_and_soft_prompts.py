"""Placeholder embeddings, through a real server and against transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont

from tests.support.adapters import save_adapter
from tests.support.vision import FULL_SIZE, TILE_ROWS, counted, noise, save_tiny_vision_model, saved, scores, url_of
from tests.support.wire import Wire
from warmchat.runners.hf.vision.tower import Vision
from warmchat.serving.load.loading import load_model

SCORED = {"max_tokens": 3, "options": {"temperature": 0, "logprobs": 0}}
WIDE = noise(FULL_SIZE, 20)  # three tiles and the whole
TABLE = torch.randn(5, 128, generator=torch.Generator().manual_seed(0))


def part(image, **settings):
    return {
        "type": "image_url",
        "image_url": {"url": url_of(saved(image)) if isinstance(image, Image.Image) else image} | settings,
    }


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(reply):
    return {"role": "assistant", "content": reply["content"]}


class Tiny:
    def __init__(self, folder):
        self.folder = folder
        self.model, self.processor = save_tiny_vision_model(folder)
        self.adapter = save_adapter(folder / "adapter", TABLE)

    @torch.no_grad()
    def assert_same(self, wire, reply, messages, images=None, before=TABLE[:0]):
        """The reply's scores are those of transformers' processor and forward."""
        tokens, logprobs = zip(*scores(wire, reply), strict=True)
        prompt = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        inputs = self.processor(text=prompt, images=images, return_tensors="pt")
        assert reply["usage"]["prompt_tokens"] == len(before) + inputs.input_ids.shape[1]
        ids = torch.cat([inputs.input_ids[0], torch.tensor(tokens)])
        embeddings = torch.cat([before, self.model.get_input_embeddings()(ids)])
        logits = self.model(inputs_embeds=embeddings[None], pixel_values=inputs.get("pixel_values")).logits[0]
        expected = logits[-len(tokens) - 1 : -1].log_softmax(-1)
        assert list(tokens) == expected.argmax(-1).tolist()
        np.testing.assert_allclose(logprobs, expected.amax(-1), atol=1e-4)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("vision"))


@pytest.fixture
def start(start_server, tiny):
    async def start(**changes):
        settings = {"model": str(tiny.folder), "device": "cpu", "precision": "float32", "threads": 1} | changes
        server = await start_server(load=load_model, **settings)
        await server.backend.loading
        return server

    return start


@pytest.fixture
def encoded(monkeypatch):
    return counted(monkeypatch, Vision, "embed")


async def test_images_are_encoded_once_and_scored_as_transformers_scores_them(start, tiny, encoded):
    wire, tall = await Wire.open(await start()), noise(50, 200)
    messages = [user(text("hello"), part(WIDE), text(" the old roof"))]
    first = await wire.turn(messages[-1]["content"], **SCORED)
    tiny.assert_same(wire, first, messages, [WIDE])
    assert len(encoded) == 4
    messages += [assistant(first), user(part(tall), text("and more"))]
    second = await wire.turn(messages[-1]["content"], **SCORED)
    tiny.assert_same(wire, second, messages, [WIDE, tall])
    assert len(encoded) == 8
    assert second["usage"]["cached_tokens"] >= first["usage"]["prompt_tokens"]


async def test_only_the_same_image_is_a_cache_hit_however_it_is_sent(start, tiny, encoded):
    server = await start()
    one, other, binary = [await Wire.open(server, name, binary=name == "c") for name in "abc"]
    first = await one.turn([part(WIDE)], **SCORED)
    same = await binary.turn([part(saved(WIDE))], **SCORED)
    tiny.assert_same(binary, same, [user(part(WIDE))], [WIDE])
    assert (same["usage"]["cached_tokens"], len(encoded)) == (first["usage"]["prompt_tokens"] - 1, 4)
    twin = noise(*WIDE.size, seed=1)
    reply = await other.turn([part(twin)], **SCORED)
    tiny.assert_same(other, reply, [user(part(twin))], [twin])
    assert reply["usage"]["cached_tokens"] <= len(tiny.processor.tokenizer.encode("<|im_start|>user\n")) + 2
    assert scores(other, reply) != scores(one, first)


@pytest.mark.parametrize("detail", [None, "auto", "high"])
async def test_a_small_image_is_enlarged_as_the_processor_does(start, tiny, encoded, detail):
    wire, image = await Wire.open(await start()), noise(20, 12)
    reply = await wire.turn([part(image, detail=detail)], **SCORED)
    tiny.assert_same(wire, reply, [user(part(image))], [image])
    assert len(encoded) == 7


async def test_low_detail_is_one_tile_on_each_route(start, encoded):
    server, seeds = await start(), iter(range(9))
    wire = await Wire.open(server)

    async def native(url, detail):
        await wire.turn([part(url, detail=detail)], parent="root", max_tokens=1)

    async def chat(url, detail):
        body = {"messages": [user(part(url, detail=detail))], "max_tokens": 1}
        (await server.http.post("/v1/chat/completions", json=body)).raise_for_status()

    async def responses(url, detail):
        body = {"input": [user({"type": "input_image", "image_url": url, "detail": detail})], "max_output_tokens": 1}
        (await server.http.post("/v1/responses", json=body)).raise_for_status()

    async def anthropic(url, detail):
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        body = {"messages": [user({"type": "image", "source": source, "detail": detail})], "max_tokens": 1}
        (await server.http.post("/v1/messages", json=body)).raise_for_status()

    for route in (native, chat, responses, anthropic):
        for detail, tiles in (("low", 1), ("high", 10)):
            encoded.clear()
            await route(url_of(saved(noise(8, 8, next(seeds)))), detail)
            assert len(encoded) == tiles


async def test_an_image_that_outgrows_the_context_is_refused_and_not_shrunk(start, encoded):
    wire, image = await Wire.open(await start(context=48)), noise(8, 8)
    assert (await wire.refused([part(image)]))["code"] == "context_overflow"
    await wire.turn([part(image, detail="low")], max_tokens=1)
    assert len(encoded) == 1


async def test_a_typed_placeholder_stays_text(start, tiny):
    wire, image = await Wire.open(await start()), noise(8, 8)
    plain = await wire.turn([part(image)], **SCORED)
    typed = await wire.turn([part(image), text("<image><fake_token_around_image>")], parent="root", **SCORED)
    spelled = tiny.processor.tokenizer.encode("<image><fake_token_around_image>", split_special_tokens=True)
    assert typed["usage"]["prompt_tokens"] - plain["usage"]["prompt_tokens"] >= len(spelled) > TILE_ROWS


async def test_a_bad_image_is_refused_and_the_session_lives(start, tiny):
    wire = await Wire.open(await start(max_image_pixels=2000))
    for image, cause in [
        (url_of(saved(WIDE)[:-100]), "cut short"),
        (url_of(saved(WIDE, "BMP")), "got BMP"),
        (noise(50, 50), "--max-image-pixels"),
        ("data:image/png;base64,*", "base64"),
    ]:
        error = await wire.refused([text("hello"), part(image)])
        assert error["code"] == "invalid"
        assert cause in error["message"]
    tiny.assert_same(wire, await wire.turn([part(WIDE)], **SCORED), [user(part(WIDE))], [WIDE])


async def test_a_soft_prompt_goes_first_and_holds_until_it_is_cleared(start, tiny):
    wire = await Wire.open(await start(soft_prompt=[f"poet={tiny.adapter}"]))
    assert "poet" in (await wire.refused("hello", options={"soft_prompt": "pet"}))["message"]
    messages, replies = [], []
    for chosen, before in [({"soft_prompt": "poet"}, TABLE), ({}, TABLE), ({"soft_prompt": ""}, TABLE[:0])]:
        messages.append(user(text("hello")))
        replies.append(await wire.turn("hello", max_tokens=3, options=SCORED["options"] | chosen))
        tiny.assert_same(wire, replies[-1], messages, before=before)
        messages.append(assistant(replies[-1]))
    assert [reply["usage"]["cached_tokens"] > len(TABLE) for reply in replies] == [False, True, False]


async def test_smolvlm_names_what_it_sees_on_the_fused_runner(start):
    server = await start(model="HuggingFaceTB/SmolVLM-256M-Instruct", precision="auto", context=512)
    assert server.generator.model.runner.name == "fused"
    image = Image.new("RGBA", (300, 200))
    ImageDraw.Draw(image).ellipse((90, 40, 210, 160), fill="red")
    wire = await Wire.open(server)
    reply = await wire.turn(
        [part(image, detail="low"), text("What shape and colour is this?")], options={"temperature": 0}
    )
    assert {"red", "circle"} <= set(reply["content"].replace(".", " ").split())
    assert reply["reason"] == "stop"


async def test_smolvlm_reads_small_print(start):
    server = await start(model="HuggingFaceTB/SmolVLM-256M-Instruct", precision="auto", context=512)
    image = Image.new("RGB", (500, 120), "white")
    ImageDraw.Draw(image).text((190, 50), "Order number 90517364", fill="black", font=ImageFont.load_default(8))
    wire = await Wire.open(server)
    question = [part(image), text("What is the order number?")]
    assert "90517364" in (await wire.turn(question, max_tokens=30, options={"temperature": 0}))["content"]
