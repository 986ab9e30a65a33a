import asyncio
import io
import json

import openai
import pydantic
import pytest
from PIL import Image

from tests.support.models import save_tiny_model
from tests.support.parrot import Parrot
from tests.support.sdk import CALL, FUNCTION, coded, sdk
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.client import image_part

TOOL = {"type": "function", "function": FUNCTION}


def user(text):
    return {"role": "user", "content": text}


def ask(client, *messages, **fields):
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    return client.chat.completions.create(model="gpt-4o", messages=messages, **fields)


async def test_the_one_model_is_listed(start_server):
    client = sdk(await start_server(model="some/model"))
    assert [model.id async for model in client.models.list()] == ["some/model"]
    assert (await client.models.retrieve("some/model")).id == "some/model"
    with pytest.raises(openai.NotFoundError, check=coded("model_not_found")):
        await client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, check=coded("unknown_url")):
        await client.moderations.create(input="a")


async def test_a_stream_adds_up_to_the_whole_answer(start_server):
    client, text = sdk(await start_server(delay=0.002)), "é\u2028🦩 one two STOP three"
    request = {"model": "", "messages": [user(f"say <think>hm</think>{text}")], "stop": ["STOP"], "logprobs": True}
    whole = await client.chat.completions.create(**request, top_logprobs=2)
    async with client.chat.completions.stream(**request, top_logprobs=2, stream_options={"include_usage": True}) as s:
        streamed = await s.get_final_completion()
    for completion in (whole, streamed):
        (choice,) = completion.choices
        assert (choice.message.content, choice.finish_reason) == (text.partition("STOP")[0], "stop")
        assert choice.message.reasoning_content == "hm"
        assert b"".join(bytes(each.bytes) for each in choice.logprobs.content).endswith(text[:-6].encode())
        assert {len(each.top_logprobs) for each in choice.logprobs.content} == {2}
        assert completion.usage.completion_tokens == len(f"<think>hm</think>{text[:-6]}".encode())
        assert completion.usage.completion_tokens_details.reasoning_tokens == len("<think>hm")
    assert (await ask(client, "go", max_completion_tokens=3)).choices[0].finish_reason == "length"


async def test_messages_reach_the_template_as_sent_and_nothing_is_stored(start_server):
    server = await start_server()
    roles = ["system", "user", "developer", "assistant", "system", "assistant"]
    messages = [{"role": role, "content": str(index) * (index != 3)} for index, role in enumerate(roles)]
    await ask(sdk(server), *messages, max_tokens=1)
    written = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    assert server.runner.prompts == [written.replace("developer", "system") + "<|im_start|>assistant\n"]
    assert (await server.http.get("/v1/sessions")).json()["sessions"] == []


async def test_a_resent_history_finds_its_own_identitys_kv_even_on_disk_after_a_restart(start_server):
    settings = {"disk_cache": "16MB", "api_key": ["ann=a", "bob=b"]}
    server, history = await start_server(**settings), [user("x" * 200)]
    first = await ask(sdk(server, "a"), *history, max_tokens=20)
    history += [first.choices[0].message.model_dump(), user("more")]

    async def cached(key):
        return (await ask(sdk(server, key), *history, max_tokens=1)).usage.prompt_tokens_details.cached_tokens

    assert [await cached("a"), await cached("b")] == [first.usage.total_tokens - 1, 0]
    await server.stop()
    server = await start_server(**settings)
    assert await cached("a") > first.usage.total_tokens


async def test_interleaved_conversations_stay_warm_on_the_stock_runner(start_tiny, tmp_path):
    save_tiny_model(tmp_path / "model", "bloom")
    client, texts = sdk(await start_tiny(model=str(tmp_path / "model"))), ["Rain falls " * 9, "the lazy dog " * 9]
    firsts = [await ask(client, text, max_tokens=2) for text in texts]
    for text, first in zip(texts, firsts, strict=True):
        second = await ask(client, text, {"role": "assistant", "content": "ok"}, "more", max_tokens=2)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


async def test_choices_share_one_prefill_of_the_prompt_and_follow_the_seed(start_server):
    server = await start_server()
    client, request = sdk(server), {"n": 3, "seed": 5, "temperature": 100, "max_tokens": 8}
    whole = await ask(client, "x" * 300, **request)
    assert sum(count for batch in server.runner.batches for _, count in batch) < 400
    assert (whole.usage.prompt_tokens, whole.usage.prompt_tokens_details.cached_tokens) == (319, 0)
    async with client.chat.completions.stream(model="", messages=[user("x" * 300)], **request) as stream:
        [_ async for _ in stream]
        streamed = [choice.message.content for choice in stream.current_completion_snapshot.choices]
    assert streamed == [choice.message.content for choice in whole.choices] and len(set(streamed)) == 3
    native = await (await Wire.open(server)).turn("x" * 300, max_tokens=8, options={"seed": 5, "temperature": 100})
    assert native["content"] == streamed[0]


async def test_tool_calls_go_round_through_the_sdks_helpers(start_server):
    class Weather(pydantic.BaseModel):
        city: str

    client, messages = sdk(await start_server()), [user(f"say {CALL}\n{CALL}")]
    tools = [openai.pydantic_function_tool(Weather, name="weather")]
    async with client.chat.completions.stream(model="", messages=messages, tools=tools) as stream:
        (choice,) = (await stream.get_final_completion()).choices
    assert choice.finish_reason == "tool_calls"
    assert [call.function.parsed_arguments for call in choice.message.tool_calls] == [Weather(city="Oslo")] * 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "snow"} for call in choice.message.tool_calls]
    after = await ask(client, *messages, choice.message, *results, tools=tools, max_tokens=1)
    assert after.usage.prompt_tokens_details.cached_tokens > 4 * len(CALL)
    other = {"type": "function", "function": {"name": "weathor"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [other]}}
    for wanted in (other, allowed):
        forced = await ask(client, f"say {CALL}", tools=[TOOL, other], tool_choice=wanted, parallel_tool_calls=False)
        assert [call.function.name for call in forced.choices[0].message.tool_calls] == ["weathor"]


async def test_response_formats_are_enforced(start_server):
    class Size(pydantic.BaseModel):
        big: bool

    client = sdk(await start_server())
    parsed = await client.chat.completions.parse(model="", messages=[user("go")], response_format=Size)
    assert isinstance(parsed.choices[0].message.parsed, Size)
    loose = await ask(client, 'say {"a": [1]} and more', response_format={"type": "json_object"})
    assert json.loads(loose.choices[0].message.content) == {"a": [1]}


async def test_an_image_is_read_and_found_again(start_server):
    parrot, file = Parrot(), io.BytesIO()
    parrot.takes_images = True
    Image.new("RGB", (8, 8)).save(file, "PNG")
    client, part = sdk(await start_server(parrot)), image_part(file.getvalue())
    first, again = [await ask(client, user([part, {"type": "text", "text": "a"}]), max_tokens=1) for _ in range(2)]
    assert "<s><s>a" in parrot.prompts[0]
    assert again.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
    with pytest.raises(openai.BadRequestError) as refused:
        await ask(client, "a", user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]))
    assert refused.value.param == "messages[1].content[0]"


@pytest.mark.parametrize(("stream", "text"), [(False, "go"), (True, "go"), (False, "x" * 3000)])
async def test_a_disconnect_stops_the_work(start_server, stream, text):
    server = await start_server(delay=0.01)

    async def call():
        [_ async for _ in await ask(sdk(server), text, stream=stream)]

    calling = asyncio.create_task(call())
    await until(lambda: len(server.runner.batches) > 3)
    calling.cancel()
    await until(lambda: not server.cache.allocated and not server.backend.services.quota.busy)
    assert len(server.runner.batches) < 60


async def test_fields_that_cannot_change_the_result_are_accepted(start_server):
    server = await start_server()
    nulls = dict.fromkeys(["stop", "n", "tools", "audio", "max_tokens", "response_format", "not_yet_invented"])
    ignored = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "tools": [],
        "tool_choice": "auto",
        "top_p": 0,
        "reasoning_effort": "low",
    }
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Hi"}]}, user("say ok") | {"name": "ann"}]
    answer = await server.http.post("/v1/chat/completions", json=nulls | ignored | {"messages": messages})
    assert answer.json()["choices"][0]["message"]["content"] == "ok"


FAULTS = [
    ({"web_search_options": {}}, "unsupported_parameter", "web_search_options"),
    ({"modalities": ["audio"]}, "unsupported_parameter", "modalities"),
    ({"tools": [{"type": "web_search"}]}, "unsupported_parameter", "tools[0].type"),
    ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "invalid_value", "tools[0].function.name"),
    ({"tool_choice": "required"}, "invalid_value", "tool_choice"),
    ({"max_completion_tokens": 0}, "invalid_value", "max_completion_tokens"),
    ({"temperature": "hot"}, "invalid_value", "temperature"),
    ({"logit_bias": {"999": 1}}, "invalid_value", "logit_bias"),
    ({"top_logprobs": 2}, "invalid_value", "top_logprobs"),
    ({"n": 129}, "invalid_value", "n"),
    ({"response_format": {"type": "json_object", "grammar": "a"}}, "unsupported_parameter", "response_format.grammar"),
    ({"n": 0}, "invalid_value", "n"),
    ({"messages": []}, "invalid_value", "messages"),
    ({"messages": [{"role": "robot", "content": ""}]}, "invalid_value", "messages[0].role"),
    ({"messages": [user([{"type": "input_audio"}])]}, "unsupported_parameter", "messages[0].content[0].type"),
    ({"messages": [user("x" * 5000)]}, "context_length_exceeded", None),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"strict": True, "schema": {"uniqueItems": True}}}},
        "unsupported_parameter",
        "response_format",
    ),
]


async def test_each_fault_is_named_in_openais_shape(start_server):
    server = await start_server(max_frame="64KB")
    for fields, code, param in FAULTS:
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(sdk(server), "hi", stream=True, extra_body=fields)
        assert (refused.value.code, refused.value.param, refused.value.type) == (code, param, "invalid_request_error")
    for body, status in ((b"{", 400), (b"[]", 400), (b"\xff", 400), (b" " * 70_000, 413)):
        answer = await server.http.post("/v1/chat/completions", content=body)
        assert (answer.status_code, set(answer.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert server.runner.batches == []


async def test_a_failed_forward_pass_is_a_server_error_in_a_stream_too(start_server):
    client = sdk(await start_server())
    with pytest.raises(openai.InternalServerError, match="forward pass"):
        await ask(client, "raise")
    with pytest.raises(openai.APIError, match="forward pass"):
        [_ async for _ in await ask(client, "raise", stream=True)]


async def test_access_and_limits_are_the_native_ones(start_server):
    server = await start_server(
        delay=0.001, api_key=["k"], max_turns=2, system_prompt="Secret", allow_origin=["http://a.example"]
    )
    with pytest.raises(openai.AuthenticationError, check=coded("invalid_api_key")):
        await ask(sdk(server), "hi")
    client = sdk(server, "k")
    with pytest.raises(openai.PermissionDeniedError):
        await ask(client, "hi", extra_headers={"Origin": "http://b.example"})
    with pytest.raises(openai.RateLimitError, match="--max-turns"):
        async with await ask(client, "go", stream=True):
            await ask(client, "hi", n=2)
    await until(lambda: not server.backend.services.quota.busy)
    with pytest.raises(openai.BadRequestError, match="sets the system prompt itself"):
        await ask(client, {"role": "developer", "content": "Mine"}, "hi")
    await ask(client, "say hi", n=2, verbosity="low")
    assert server.runner.prompts[-1].startswith("<|im_start|>system\nSecret\n\nKeep your answers short.<")
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}
    preflight = await server.http.options("/v1/chat/completions", headers={"Origin": "http://a.example", **asking})
    assert preflight.status_code == 200
