"""Replies over a real llama-server, against what it answers when it is asked directly."""

import json
import re

import httpx
import jsonschema
import pytest

from tests.support.servers import until
from tests.support.tokenizers import byte_level
from tests.support.wire import Wire
from warmchat.serving.outside.llama_server import NO_PARSER

TOKENIZER = byte_level()
END = TOKENIZER.token_to_id("<|im_end|>")
GREEDY = {"temperature": 0, "logit_bias": {str(END): -100}}
SCHEMA = {
    "type": "object",
    "properties": {"sky": {"enum": ["red", "blue"]}, "rain": {"type": "boolean"}, "n": {"enum": [10, 200, 3000]}},
    "required": ["sky", "rain", "n"],
    "additionalProperties": False,
}


def only(text):
    """Biases that leave the model a choice among the bytes of this text."""
    return {str(token): 100 for character in text for token in TOKENIZER.encode(character).ids}


def prompt_of(question):
    return TOKENIZER.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n").ids


async def directly(engine, prompt, count, biases=GREEDY["logit_bias"], **fields):
    pairs = [[int(token), bias] for token, bias in biases.items()]
    body = {"prompt": prompt, "n_predict": count, "temperature": 0, "logit_bias": pairs, "return_tokens": True}
    plain = {"cache_prompt": False, "chat_parser": NO_PARSER}
    async with httpx.AsyncClient(trust_env=False) as http:
        response = await http.post(f"{engine.url}/completion", json=body | plain | fields)
    return json.loads(response.raise_for_status().content.decode(errors="replace"))


def text_of(tokens):
    return TOKENIZER.decode(tokens).lstrip()


def scores_of(wire, turn):
    deltas = (event for event in wire.events if event["type"] == "delta" and event["turn"] == turn)
    return [score for delta in deltas for score in delta.get("tokens", ())]


async def test_a_greedy_reply_has_the_engines_tokens(engine, start_over):
    server, texts = await start_over(engine), []
    for number, question in enumerate(["hello", "Rain falls", "red blue sky!", "é € 龘", "the quick fox", "no"]):
        biases = only("aéñ€") if number % 2 else GREEDY["logit_bias"]
        wire = await Wire.open(server, f"s{number}")
        options = {"temperature": 0, "logit_bias": biases}
        message = await wire.done(turn := await wire.start(question, max_tokens=60, options=options))
        expected = (await directly(engine, prompt_of(question), 60, biases))["tokens"][:60]
        assert wire.text(turn) == message["content"]
        assert message["content"].strip() == text_of(expected).strip()
        assert (message["reason"], message["usage"]["completion_tokens"]) == ("length", 60)
        texts.append(message["content"])
    assert re.search("[éñ€]", "".join(texts)) and "\ufffd" in "".join(texts)


async def test_scores_are_the_engines(engine, start_over):
    wire, biases = await Wire.open(await start_over(engine)), only("abc")
    options = {"temperature": 0, "logit_bias": biases, "logprobs": 3}
    await wire.done(turn := await wire.start("hello", max_tokens=8, options=options))
    expected = (await directly(engine, prompt_of("hello"), 8, biases, n_probs=3))["completion_probabilities"]
    ours = scores_of(wire, turn)
    assert [each["logprob"] for each in ours] == pytest.approx([each["logprob"] for each in expected], abs=0.01)
    assert [top["id"] for top in ours[0]["top"]] == [top["id"] for top in expected[0]["top_logprobs"]]


async def test_the_engines_own_sampling_defaults_do_not_count(start_engine, start_over, tmp_path):
    plain, skewed = await start_engine(), await start_engine("--repeat-penalty", 5, "--top-k", 1, "--mirostat", 2)
    options, replies = {"temperature": 1, "seed": 7, "logit_bias": only("abcdefg")}, []
    for name, each in {"plain": plain, "skewed": skewed}.items():
        wire = await Wire.open(await start_over(each, data_dir=tmp_path / name), name)
        replies.append((await wire.turn("hello", max_tokens=40, options=options))["content"])
    assert replies[0] == replies[1] and len(set(replies[0])) > 2


async def test_a_stop_string_is_ours_and_closes_the_engines_stream(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    options = {"temperature": 0, "logit_bias": only("abcdefg")}
    whole = (await wire.turn("hello", max_tokens=40, options=options))["content"]
    stop = whole[20:23]
    message = await wire.turn("hello", parent="root", max_tokens=900, options=options | {"stop": stop})
    assert (message["content"], message["reason"]) == (whole.partition(stop)[0], "stop")
    await until(lambda: not engine.relay.open_streams)


async def test_the_end_token_ends_a_reply_but_not_before_min_tokens(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    eager = {"temperature": 0, "logit_bias": {str(END): 100} | dict.fromkeys(only("ab"), 50)}
    at_once, later = await wire.turn("hello", options=eager), await wire.turn("hi", options=eager | {"min_tokens": 9})
    assert (at_once["content"], at_once["reason"]) == ("", "stop")
    assert (len(later["content"]), later["reason"]) == (9, "stop")


async def test_bad_words_are_never_written(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    options = {"temperature": 1, "seed": 1, "logit_bias": only("xyz")}
    assert "xy" in (await wire.turn("hello", max_tokens=80, options=options))["content"]
    message = await wire.turn("hello", parent="root", max_tokens=80, options=options | {"bad_words": ["xy"]})
    assert len(message["content"]) == 80 and "xy" not in message["content"]


async def test_a_schema_goes_to_the_engine(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    earlier = len(engine.relay.calls)
    message = await wire.turn("hello", max_tokens=300, options={"json_schema": SCHEMA, "seed": 3})
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert [call.get("json_schema") for call in engine.relay.calls[earlier:]] == [SCHEMA]


async def test_a_schema_holds_when_the_engine_dies_inside_it(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    engine.relay.hold_after(8)
    turn = await wire.start("hello", max_tokens=300, options={"json_schema": SCHEMA, "seed": 3})
    await wire.expect("delta")
    engine.relay.cut()
    message = await wire.done(turn)
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    assert wire.text(turn) == message["content"] and "json_schema" not in engine.relay.calls[-1]


async def test_a_required_call_is_made_and_parsed(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    message = await wire.turn("hi", max_tokens=250, options={"tools": [tool], "tool_choice": "required", "seed": 1})
    (call,) = (each["function"] for each in message["tool_calls"])
    assert call["name"] == "weather"
    jsonschema.validate(json.loads(call["arguments"]), SCHEMA)


async def test_what_no_engine_can_do_is_refused_by_name(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    for name, value in {"beams": 2, "logits": True, "prompt_logprobs": 1, "word_bias": {"a": 1}}.items():
        error = await wire.refused("hello", options={name: value})
        assert (error["code"], error["field"]) == ("unsupported", f"options.{name}")
        assert "llama-server" in error["message"]


async def test_history_is_trimmed_to_the_engines_context(start_engine, start_over):
    server = await start_over(await start_engine("--ctx-size", 256, slots=1))
    assert (await server.http.get("/ready")).json()["context"] == 256
    wire = await Wire.open(server)
    for _ in range(6):
        message = await wire.turn("the quick brown fox " * 5, max_tokens=30, options=GREEDY)
        assert message["reason"] == "length" and message["usage"]["prompt_tokens"] <= 226


async def test_the_openai_route_gives_the_same_reply(engine, start_over):
    server, biases = await start_over(engine), only("abcdefg")
    body = {
        "messages": [{"role": "user", "content": "hello"}],
        "temperature": 0,
        "max_tokens": 30,
        "logit_bias": biases,
    }
    first, second = [(await server.http.post("/v1/chat/completions", json=body)).json() for _ in range(2)]
    expected = text_of((await directly(engine, prompt_of("hello"), 30, biases))["tokens"])
    assert first["choices"][0]["message"]["content"] == expected
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == len(prompt_of("hello")) - 1


async def test_embeddings_are_refused_with_the_cause(engine, start_over, tiny_gguf):
    server = await start_over(engine)
    response = await server.http.post("/v1/embeddings", json={"model": str(tiny_gguf), "input": "hello"})
    assert response.status_code == 400 and "outside engine" in response.json()["error"]["message"]
