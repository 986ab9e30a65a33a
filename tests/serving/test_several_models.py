"""Several real, tiny models in one server."""

import base64
import shutil
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.support.loading import edit_json
from tests.support.models import save_tiny_model
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.client import connect, soft_table

GREEDY = {"temperature": 0, "logprobs": 0}
TABLE = torch.randn(5, 128, generator=torch.Generator().manual_seed(0)).numpy()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_tiny_model(folder / "qwen", "qwen3", max_position_embeddings=512)
    save_tiny_model(folder / "large", "llama", num_hidden_layers=16)
    (folder / "notes").mkdir()
    return folder


def as_json(rows):
    return {"shape": list(rows.shape), "data": base64.b64encode(rows.astype("<f4").tobytes()).decode()}


async def scores(wire, **options):
    """Of a reply to a new conversation."""
    turn = await wire.start("hello", parent="root", max_tokens=6, options=GREEDY | options)
    reply = await wire.done(turn)
    return reply, [token for event in wire.events if event["turn"] == turn for token in event.get("tokens", ())]


@pytest.mark.parametrize("precision", ["int8", "float32"])
async def test_a_model_answers_as_it_does_alone_and_its_weights_are_freed(start_tiny, folder, tmp_path, precision):
    name, given = str(folder / "qwen"), {"precision": precision, "kv_memory": "4MB"}
    alone = await start_tiny(model=name, data_dir=tmp_path / "alone", **given)
    _, expected = await scores(await Wire.open(alone))
    server = await start_tiny(allow_model=[f"{folder}/*"], model_memory="8MB", **given)
    default_runner, wire = weakref.ref(server.generator.model.runner), await Wire.open(server)
    assert [(each["name"], each["context"]) for each in wire.ready["models"][1:]] == [
        (str(folder / "large"), 1024),
        (name, 512),
    ]
    await wire.turn("hello")
    assert (await scores(wire, model=name))[1] == expected
    assert default_runner() is None


async def test_a_model_that_can_never_fit_is_refused_with_both_sizes(start_tiny, folder):
    server = await start_tiny(allow_model=[f"{folder}/*"], model_memory="4MB", kv_memory=None)
    error = await (await Wire.open(server)).refused("hello", options={"model": str(folder / "large")})
    assert "needs 8.5MB at float32, and all models together have 4.0MB (--model-memory)" in error["message"]
    assert server.generator


async def test_flags_for_the_default_model_do_not_break_another(start_tiny, folder):
    template = "{{ tone }}{% for m in messages %}{{ m.content }}{% endfor %}"
    options = {"template_args": {"tone": "dry"}, "logit_bias": {"5": 100}}
    server = await start_tiny(
        allow_model=[f"{folder}/*"], context=1000, chat_template=template, default_options=options
    )
    wire = await Wire.open(server)
    await wire.turn("hello", options={"template_args": {"tone": "warm"}})
    await wire.turn("hello", options={"model": str(folder / "qwen"), "logprobs": 0})
    assert {token["id"] for event in wire.events for token in event.get("tokens", ())} - {5}


async def test_only_allowed_models_are_downloaded(start_tiny, folder, hub, tmp_path):
    for name in ("good/named", "good/matched", "other/base"):
        hub.publish(name, folder / "qwen")
    shutil.copytree(folder / "notes", tmp_path / "adapter")
    (tmp_path / "adapter" / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="other/base")
    save_file({"unused": torch.zeros(1)}, tmp_path / "adapter" / "adapter_model.safetensors")
    hub.publish("good/adapter", tmp_path / "adapter")
    server = await start_tiny(allow_model=["good/named", "good/*"])
    await until(lambda: server.backend.catalogue.choice("good/named")["context"] == 512)
    assert "model.safetensors" not in hub.downloads

    wire = await Wire.open(server)
    assert (await wire.refused("hi", options={"model": "other/base"}))["code"] == "invalid"
    assert "--allow-model does not name" in (await wire.refused("hi", options={"model": "good/adapter"}))["message"]
    assert "was not found" in (await wire.refused("hi", options={"model": "good/none"}))["message"]
    assert (await wire.turn("hi", options={"model": "good/matched"}))["model"] == "good/matched"
    assert not [path for path in hub.requests if "other" in path]


async def test_a_table_in_the_request_is_the_same_as_one_loaded_by_name(start_tiny, tmp_path, folder):
    save_file({"prompt_embeddings": torch.from_numpy(TABLE)}, tmp_path / "table.safetensors")
    flags = {"precision": "int8", "soft_prompt": [f"named={tmp_path}/table.safetensors"]}
    server = await start_tiny(allow_model=[f"{folder}/*"], **flags)
    wire, binary = await Wire.open(server, "json"), await Wire.open(server, "binary", binary=True)
    plain, by_name = (
        await scores(await Wire.open(server)),
        await scores(await Wire.open(server, "n"), soft_prompt="named"),
    )
    in_json = await scores(wire, soft_prompt=as_json(TABLE))
    in_bytes = await scores(binary, soft_prompt={"shape": [5, 128], "data": TABLE.tobytes()})
    assert by_name[1] == in_json[1] == in_bytes[1] != plain[1]
    assert in_json[0]["usage"]["cached_tokens"] == in_json[0]["usage"]["prompt_tokens"] - 1
    changed, _ = await scores(await Wire.open(server, "changed"), soft_prompt=as_json(TABLE[::-1]))
    assert changed["usage"]["cached_tokens"] == 0

    # It holds along the path, for its own model alone.
    assert (await wire.turn("more"))["usage"]["cached_tokens"] >= in_json[0]["usage"]["prompt_tokens"]
    counts = []
    for options in ({"model": str(folder / "qwen")}, {"model": ""}, {"soft_prompt": ""}):
        counts.append((await wire.turn("more", parent=in_json[0]["id"], options=options))["usage"]["prompt_tokens"])
    assert counts == [counts[2], counts[2] + 5, counts[2]]

    async with connect(server.url) as chat:
        options = GREEDY | {"max_tokens": 6, "soft_prompt": soft_table(TABLE)}
        await (reply := await chat.send("hello", options=options)).result()
    assert reply.tokens == by_name[1]


@pytest.mark.parametrize("reply", [True, False])
async def test_a_bad_table_is_refused_before_it_is_stored(start_tiny, reply):
    server = await start_tiny()
    wire, good = await Wire.open(server), as_json(TABLE)
    faults = [
        (as_json(TABLE[:, :64]), "width 128, got 64"),
        (good | {"shape": [4, 128]}, "expected 2048 bytes"),
        (good | {"shape": [640]}, "[rows, width]"),
        (good | {"data": "!" + good["data"][1:]}, "base64"),
        ({"data": good["data"]}, "{shape, data}"),
        (as_json(TABLE * np.nan), "finite"),
        (as_json(TABLE * 1e30), "finite"),
        (as_json(np.zeros((1024, 128))), "fill the context"),
    ]
    for table, words in faults:
        error = await wire.refused("hello", reply=reply, options={"soft_prompt": table})
        assert error["code"] == "invalid" and words in error["message"] and "options.soft_prompt" in error["field"]
    assert await server.stored("s") is None
