"""Logits processors and beam search, through a server."""

import asyncio

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.parrot import Parrot
from tests.support.tokenizers import bytes_only
from tests.support.wire import Wire
from warmchat.errors import StartupError

COMMA = bytes_only().token_to_id(",")


async def test_turns_with_different_options_in_one_batch_each_equal_generate(start_tiny, tiny_llama):
    server, (folder, model) = await start_tiny(), tiny_llama
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hello"}], add_generation_prompt=True)
    eager = {"logit_bias": {"3": 30}}, {"sequence_bias": [[[3], 30.0]]}
    cases = [
        ({}, {}),
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        (eager[0] | {"min_tokens": 6}, eager[1] | {"min_new_tokens": 6}),
        ({"stop_token_ids": list(range(100, 160))}, {"eos_token_id": [3, *range(100, 160)]}),
        ({"beams": 3, "length_penalty": 0.5}, {"num_beams": 3, "length_penalty": 0.5}),
        ({"beams": 3, "repetition_penalty": 1.5}, {"num_beams": 3, "repetition_penalty": 1.5}),
        (eager[0] | {"beams": 2, "min_tokens": 4}, eager[1] | {"num_beams": 2, "min_new_tokens": 4}),
    ]

    async def tokens_for(index, options):
        wire = await Wire.open(server, str(index))
        await wire.turn("hello", max_tokens=16, options={"temperature": 0, "logprobs": 0} | options)
        return [score["id"] for event in wire.events for score in event.get("tokens", ())]

    results = await asyncio.gather(*(tokens_for(index, ours) for index, (ours, _) in enumerate(cases)))
    for tokens, (_, theirs) in zip(results, cases, strict=True):
        expected = model.generate(torch.tensor([prompt["input_ids"]]), max_new_tokens=16, do_sample=False, **theirs)
        assert tokens == expected[0, len(prompt["input_ids"]) :].tolist(), theirs
    assert len(set(map(tuple, results))) >= 6


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop_token_ids": [COMMA]}, "one"),
        ({"stop": ",", "min_tokens": 5}, "one, two"),
        ({"stop": "wo", "beams": 3}, "one, t"),
        ({"stop": ",", "min_tokens": 5, "beams": 2}, "one, two"),
        ({"bad_words": ["two"]}, "one, tw!, three"),
        ({"word_bias": {"two": -100}}, "one, tw!, three"),
        ({"word_bias": {"z": 100}, "max_tokens": 3}, "zzz"),
    ],
)
async def test_logits_processors_change_the_text(start_server, options, expected):
    wire = await Wire.open(await start_server(), binary=True)
    options = {"logit_bias": {bytes_only().token_to_id("!"): 1}} | options  # MessagePack allows a number as a key
    assert (await wire.turn("say one, two, three", options=options))["content"] == expected


async def test_a_bad_word_cannot_probe_the_servers_system_prompt(start_server):
    wire = await Wire.open(await start_server(system_prompt="ZQ42"))
    reply = await wire.turn("say #", options={"bad_words": ["j" * 100, "ZQ42\nuser\nsay #\nassistant\n#"]})
    assert reply["content"] == "#"


async def test_options_that_leave_no_token_end_that_turn_alone(start_server):
    wire = await Wire.open(await start_server())
    reply = await wire.turn("go", options={"json_schema": {"const": 7}, "bad_words": ["7"], "temperature": 1})
    assert (reply["reason"], reply["error"]) == ("error", "the options rule out every token")
    assert (await wire.turn("say hi"))["content"] == "hi"


async def test_a_default_yields_to_an_option_that_conflicts_with_it(start_server):
    wire = await Wire.open(await start_server(default_options={"stop": "1", "temperature": 100, "top_k": 200}))
    assert (await wire.turn("say [1]", options={"json_schema": {}, "beams": 2}))["content"] == "[1]"


async def test_defaults_that_could_never_work_stop_the_start(start_tiny):
    with pytest.raises(StartupError, match="--default-options: logit_bias: there is no token 999"):
        await start_tiny(default_options={"logit_bias": {"999": 1}})


@pytest.mark.parametrize(
    "options",
    [
        {"beams": 3},
        {
            "temperature": 30,
            "seed": 4,
            "frequency_penalty": 2,
            "json_schema": {"pattern": "^[a-z]{60}$", "type": "string"},
        },
    ],
)
async def test_a_reply_with_a_logits_processor_resumes_unchanged_after_a_restart(start_server, options):
    server = await start_server(Parrot(delay=0.005))
    wire = await Wire.open(server)
    turn = await wire.start("go", max_tokens=70, options=options)
    await wire.expect("delta")
    await server.stop()
    await wire.closed()
    assert wire.events[-1]["type"] == "delta"
    resumed = await Wire.open(await start_server(), cursor=wire.events[-1]["cursor"])
    await resumed.done(turn)
    undisturbed = await resumed.turn("go", parent="root", max_tokens=70, options=options)
    assert wire.text(turn) + resumed.text(turn) == undisturbed["content"]
