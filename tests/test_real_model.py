"""The whole server on real models, against transformers."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.support.models import SMALL_MODEL
from tests.support.parrot import Parrot
from tests.support.servers import ServerProcess, until
from warmchat.client import connect
from warmchat.serving.load.loading import load_model

pytestmark = pytest.mark.long

QUESTIONS = [
    "Name a colour.",
    "And another one?",
    "What is 2 + 3?",
    "Write a line about rain.",
    "Translate 'thank you' into French.",
    "Show a Python function that adds two numbers.",
    "Which colour did you name first?",
    "Reply with an emoji 🦩",
    "Is Paris in France?",
    "Say goodbye.",
]
STORY = "Tell a long story about a lighthouse."


async def ask(chat, *arguments, **options):
    reply = await chat.send(*arguments, options=options)
    return await reply.result(), reply.tokens


@pytest.fixture
def start_real(start_server):
    async def start(model, **settings):
        server = await start_server(Parrot(), load_model, model=model, kv_memory="512MB", device="cpu", **settings)
        await server.backend.loading
        return server

    return start


@pytest.fixture(scope="module")
def fused_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with ServerProcess(
        folder, "--model", SMALL_MODEL, "--device", "cpu", "--disk-cache", 0, "--no-read-ahead", fresh_starts=1
    ) as server:
        yield server


async def test_ten_greedy_turns_in_float32_equal_generate_on_the_full_history(start_real):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(SMALL_MODEL)  # which reads tokenizer.json as it is
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    history, earlier = [], 0
    async with connect((await start_real(SMALL_MODEL, precision="float32")).url) as chat:
        for question in QUESTIONS:
            reply, scores = await ask(chat, question, temperature=0, max_tokens=16, logprobs=0)
            history.append({"role": "user", "content": question})
            inputs = tokenizer.apply_chat_template(history, add_generation_prompt=True, return_tensors="pt")
            length = inputs["input_ids"].shape[1]
            expected = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, length:].tolist()
            assert [score["id"] for score in scores] == expected
            assert reply["content"] == tokenizer.decode(expected, skip_special_tokens=True)
            assert earlier <= reply["usage"]["cached_tokens"] < length == reply["usage"]["prompt_tokens"]
            history.append({"role": "assistant", "content": reply["content"]})
            earlier = length


async def test_a_model_without_a_template_stops_at_the_next_speaker(start_real):
    shots = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Hello"))] * 4
    async with connect((await start_real("distilbert/distilgpt2")).url) as chat:
        reply = await chat.send(messages=[*shots, shots[0]], options={"temperature": 0, "max_tokens": 30})
        message = await reply.result()
    assert (message["content"], message["reason"]) == ("Hello", "stop")


def test_the_banner_says_what_is_running(fused_server):
    output = " ".join(fused_server.log.read_text().split())
    for fact in ("Packing weights", "device cpu", "runner fused", "precision int8", "context 8,192", fused_server.url):
        assert fact in output


async def test_fused_scores_are_identical_warm_and_alone_or_cold_and_batched(fused_server):
    options = {"temperature": 0.8, "seed": 11, "max_tokens": 24, "logprobs": 3}
    async with connect(fused_server.url, "warm") as chat:
        await ask(chat, STORY, **options)
        warm, warm_scores = await ask(chat, "Shorter, please.", **options)
        history = chat.history()[:-1]
    fused_server.kill()
    fused_server.start()
    async with connect(fused_server.url) as other, connect(fused_server.url) as chat:
        unrelated = [{"role": "system", "content": "Be thorough."}, {"role": "user", "content": STORY}]
        beside = await other.send(messages=unrelated, options={"max_tokens": 200, "temperature": 0})
        reply = await chat.send(messages=history, options=options)
        cold = await reply.result()
        await beside.cancel()
    assert cold["usage"]["cached_tokens"] == 0 < warm["usage"]["cached_tokens"]
    assert reply.tokens == warm_scores


async def test_reading_ahead_the_disk_tier_and_speculation_change_no_fused_score(fused_server):
    options = {"temperature": 0.6, "seed": 3, "max_tokens": 48, "logprobs": 3}
    passage = "The old lighthouse keeper climbed the winding stairs every evening, and lit the lamp for the boats. " * 3
    opening, request = (
        [{"role": "user", "content": passage}, {"role": "assistant", "content": "Noted."}],
        "Repeat my text.",
    )
    async with connect(fused_server.url) as chat:
        plain = await chat.send(
            messages=[*opening, {"role": "user", "content": request}], options=options | {"draft_tokens": 0}
        )
        await plain.result()
    shared = ["--model", SMALL_MODEL, "--device", "cpu", "--draft-model", SMALL_MODEL]
    folder = fused_server.log.parent / "warm"
    folder.mkdir()
    with ServerProcess(folder, *shared, "--cache-dir", folder.parent / "cache") as server:
        async with connect(server.url, "s") as chat:
            await (await chat.send(messages=opening, reply=False)).result()
            await until(lambda: len(list(folder.parent.glob("cache/kv/*/*/" + "?" * 32))) >= 3)
        server.kill()
        server.start()
        async with connect(server.url, "s") as chat:
            for length in range(1, len(request) + 1):
                chat.prepare(request[:length])
                await asyncio.sleep(0.05)
            await asyncio.sleep(1)
            warm, scores = await ask(chat, request, **options)
    assert scores == plain.tokens
    assert warm["usage"]["cached_tokens"] > 96 and warm["usage"]["accepted_tokens"] > 0


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7, "seed": 5}], ids=["greedy", "seeded"])
async def test_after_a_kill_a_fused_reply_ends_exactly_as_it_would_have(fused_server, options):
    async with connect(fused_server.url) as reference, connect(fused_server.url) as chat:
        expected, _ = await ask(reference, STORY, max_tokens=120, **options)
        reply = await chat.send(STORY, options={"max_tokens": 120, **options})
        pieces = aiter(reply)
        text = await anext(pieces) + await anext(pieces)
        fused_server.kill()
        assert len(reply.text) < len(expected["content"]) / 2
        await asyncio.to_thread(fused_server.start)
        assert text + "".join([piece async for piece in pieces]) == expected["content"]


def test_ctrl_c_stops_a_reply_in_the_terminal_and_the_chat_goes_on(fused_server):
    command = [sys.executable, "-m", "warmchat", "chat", "--url", fused_server.url, "--options", '{"temperature": 0}']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as chat:
        os.write(chat.stdin.fileno(), f"{STORY}\nWhat is the capital of France?\n".encode())
        chat.stdout.readline()
        chat.stdout.read(20)
        chat.send_signal(signal.SIGINT)
        output = chat.communicate(timeout=120)[0].decode()
    first, second = (line for line in output.splitlines() if "prompt tokens reused" in line)
    assert first.endswith("stopped]")
    assert ("first token" in second, "tokens/s" in second, "Paris" in output, chat.returncode) == (True, True, True, 0)
