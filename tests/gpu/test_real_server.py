"""`warmchat serve` in a process of its own, on a random model: on CUDA if there is any, and otherwise on the CPU."""

import math
import random
import string
from types import SimpleNamespace

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.device import DEVICE
from tests.support.models import save_tiny_model
from tests.support.servers import ServerProcess, scrape
from tests.support.wire import Wire

CONTEXT, LONG = 2048, 1500  # the cache holds two contexts
SCORED = {"temperature": 0, "logprobs": 5, "min_tokens": 20}
# So hot that the seed decides the tokens, and not how the logits of a recomputed history were rounded.
HOT = {"temperature": 100, "seed": 1, "min_tokens": LONG, "max_tokens": LONG}
LOGIT_SCALE = 0.01  # of the output head, which makes the highest temperature that much hotter
ROUNDING = 0.15 * LOGIT_SCALE  # of a log probability, in bfloat16 or with int8 activations


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("real-server")


@pytest.fixture(scope="module")
def model(folder):
    model = save_tiny_model(folder / "model", "llama", max_position_embeddings=CONTEXT)
    model.lm_head.weight.data *= LOGIT_SCALE
    model.save_pretrained(folder / "model")
    return model


@pytest.fixture(scope="module")
def server(folder, model):
    flags = "--model", folder / "model", "--device", DEVICE, "--kv-memory", "2MB", "--host-cache", "16MB"
    with ServerProcess(folder, *flags, fresh_starts=math.inf if DEVICE == "cuda" else 0) as server:
        yield server
    assert "Traceback" not in server.log.read_text()


def letters(count, seed):
    return "".join(random.Random(seed).choices(string.ascii_uppercase, k=count))  # each is a token


def first_scores(wire, reply):
    first = next(token for event in wire.events if event["turn"] == reply["turn"] for token in event.get("tokens", ()))
    return {each["id"]: each["logprob"] for each in first["top"]}


async def host_hits(server, folder):
    async with httpx.AsyncClient(base_url=server.http_url, trust_env=False) as http:
        backend = SimpleNamespace(settings=SimpleNamespace(model=str(folder / "model")))
        return (await scrape(SimpleNamespace(http=http, backend=backend)))["cache_hits_total host"]


def test_the_server_runs_on_the_device_with_every_fast_part(server):
    ready = httpx.get(f"{server.http_url}/ready", trust_env=False).json()
    assert (ready["device"], ready["runner"]) == (DEVICE, "packed" if DEVICE == "cuda" else "fused")
    assert all(ready["fast_parts"].values()) and "WARNING" not in server.log.read_text()


async def test_a_chat_has_transformers_scores_and_reuses_its_history(server, folder, model):
    wire, text = await Wire.open(server, "chat"), letters(100, seed=0)
    first, second = [await wire.turn(each, options=SCORED) for each in (text, "Go on.")]
    prompt = AutoTokenizer.from_pretrained(folder / "model").apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=False
    )
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    scores = first_scores(wire, first)
    assert len(scores) == 5 and scores == pytest.approx({id: expected[id].item() for id in scores}, abs=ROUNDING)
    assert second["content"] == wire.text(second["turn"]) and second["usage"]["cached_tokens"] >= len(prompt)


async def test_a_cancel_keeps_what_was_sent_and_the_session_goes_on(server):
    wire = await Wire.open(server, "cancel")
    turn = await wire.start("Talk.", options=HOT)
    await wire.expect("delta")
    await wire.send("cancel", turn=turn)
    reply = await wire.done(turn)
    assert (reply["reason"], reply["content"]) == ("cancelled", wire.text(turn))
    assert reply["usage"]["completion_tokens"] < LONG
    assert (await wire.turn("Go on.", options=SCORED))["reason"] == "length"


async def test_an_evicted_session_returns_from_host_memory_with_the_same_scores(server, folder):
    wire, text = await Wire.open(server, "evicted"), letters(500, seed=1)
    before = await wire.turn(text, options=SCORED)
    scores, hits = first_scores(wire, before), await host_hits(server, folder)
    await wire.socket.close()
    crowd = [await Wire.open(server, f"crowd{index}") for index in range(4)]
    for index, other in enumerate(crowd):
        await other.turn(letters(LONG, seed=2 + index), max_tokens=1)
    wire = await Wire.open(server, "evicted")
    after = await wire.turn(text, parent="root", options=SCORED)
    assert after["usage"]["cached_tokens"] >= 480 and await host_hits(server, folder) >= hits + 15
    again = first_scores(wire, after)
    assert sorted(again.values()) == pytest.approx(sorted(scores.values()), abs=ROUNDING)
    assert max(scores, key=scores.get) in again


async def test_a_kill_in_mid_reply_loses_and_repeats_no_text(server):
    expected = await (await Wire.open(server, "undisturbed")).turn("Talk.", options=HOT)
    wire = await Wire.open(server, "killed")
    turn = await wire.start("Talk.", options=HOT)
    while len(wire.text(turn)) < 10:
        await wire.receive()
    server.kill()
    await wire.closed()
    assert wire.events[-1]["type"] == "delta", "the reply ended before the kill"
    server.start()
    again = await Wire.open(server, "killed", cursor=wire.events[-1]["cursor"])
    reply = await again.done(turn)
    assert wire.text(turn) + again.text(turn) == reply["content"] == expected["content"]
    assert reply["usage"]["completion_tokens"] == LONG
