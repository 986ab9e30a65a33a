"""Anthropic's own client, with its strict validation on."""

import base64
import io

import anthropic
import pytest
from PIL import Image

from tests.support.chat_templates import TEMPLATES
from tests.support.parrot import Parrot
from tests.support.sdk import CALL, PARAMETERS
from tests.support.servers import scrape, until

TOOL = {"name": "weather", "input_schema": PARAMETERS, "cache_control": {"type": "ephemeral"}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def sdk(server, key="unused"):
    return anthropic.AsyncAnthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False),
        _strict_response_validation=True,
    )


def request(*messages, **fields):
    listed = [{"role": "user", "content": each} if isinstance(each, str | list) else each for each in messages]
    return {"model": "any", "max_tokens": 300, "messages": listed} | fields


async def streamed(client, **fields):
    async with client.messages.stream(**fields) as stream:
        events = [event async for event in stream]
        return await stream.get_final_message(), events


def blocks(message):
    return [block.model_dump(exclude_none=True, exclude={"id", "signature"}) for block in message.content]


async def test_thinking_text_and_calls_are_the_same_streamed_or_whole_and_the_next_request_is_warm(start_server):
    server = await start_server(delay=0.002, chat_template=TEMPLATES["Hermes"])
    client, question = sdk(server), f"say <think>Hm</think>Let me see.{CALL}\n{CALL}"
    asked = request(question, tools=[TOOL, {"type": "web_search_20250305", "name": "web_search"}], thinking=THINKING)
    (message, events), whole = await streamed(client, **asked), await client.messages.create(**asked)
    call = {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}
    expected = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Let me see."}, call, call]
    assert blocks(message) == blocks(whole) == expected and message.stop_reason == whole.stop_reason == "tool_use"
    assert sum(event.type == "input_json" for event in events) > 2
    assert (message.usage.cache_read_input_tokens, whole.usage.input_tokens) == (0, 1)
    assert message.usage.input_tokens == (await client.messages.count_tokens(**without_limit(asked))).input_tokens

    results = [{"type": "tool_result", "tool_use_id": block.id, "content": "cold"} for block in message.content[2:]]
    results[1] |= {"is_error": True, "content": [{"type": "text", "text": "no"}]}
    reply = {"role": "assistant", "content": [block.model_dump(exclude_none=True) for block in message.content]}
    later = await client.messages.create(
        **asked | request(question, reply, [*results, {"type": "text", "text": "say ok"}])
    )
    assert later.content[0].text == "ok" and later.stop_reason == "end_turn"
    assert later.usage.cache_read_input_tokens >= message.usage.input_tokens + message.usage.output_tokens - 1
    assert "tool\nThe call failed.\n\nno<" in server.runner.prompts[-1]


def without_limit(fields):
    return {name: value for name, value in fields.items() if name != "max_tokens"}


async def test_a_changing_billing_line_and_a_later_system_message_leave_the_cache_alone(start_server):
    server = await start_server(chat_template=TEMPLATES["Qwen3-Coder"])
    client = sdk(server)

    def system(nonce):
        return [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: cch={nonce};", "Be brief.")]

    first = await client.messages.create(**request("say one", system=system(1)))
    history = "say one", {"role": "assistant", "content": "one"}, {"role": "system", "content": "Mind it."}, "two"
    second = await client.messages.create(**request(*history, system=system(2)))
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens + 3
    assert "billing" not in server.runner.prompts[-1] and "Mind it.\n\ntwo" in server.runner.prompts[-1]


async def test_a_last_assistant_message_is_continued_and_each_way_of_ending_is_named(start_server):
    client = sdk(await start_server())
    continued = await client.messages.create(**request("say red sky", {"role": "assistant", "content": "red"}))
    assert (continued.content[0].text, continued.stop_reason) == (" sky", "end_turn")
    stopped, _ = await streamed(client, **request("say a, b; c", stop_sequences=["!", ";"]))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("a, b", "stop_sequence", ";")
    assert (await client.messages.create(**request("go", max_tokens=3))).stop_reason == "max_tokens"
    unasked = await client.messages.create(**request("say <think>Hm</think>Yes"))
    assert blocks(unasked) == [{"type": "text", "text": "Yes"}]
    warmed = await client.messages.create(**request("say later", max_tokens=0))
    assert warmed.content == [] and (await client.messages.create(**request("say later"))).usage.input_tokens == 1


async def test_a_call_or_a_schema_can_be_forced_and_images_reach_the_model(start_server):
    parrot = Parrot()
    parrot.takes_images = True
    client, picture = sdk(await start_server(parrot)), io.BytesIO()
    clock = {"name": "clock", "input_schema": {"type": "object", "properties": {}}}
    forced = await client.messages.create(
        **request("go", tools=[TOOL, clock], tool_choice={"type": "tool", "name": "clock"})
    )
    assert blocks(forced) == [{"type": "tool_use", "name": "clock", "input": {}}]
    schema = {"format": {"type": "json_schema", "schema": {"const": [1], "uniqueItems": True}}}
    assert (await client.messages.create(**request("go", output_config=schema))).content[0].text == "[1]"
    Image.new("RGB", (8, 8)).save(picture, "PNG")
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(picture.getvalue()).decode()}
    counts = [
        (
            await client.messages.count_tokens(**without_limit(request([*images, {"type": "text", "text": "a"}])))
        ).input_tokens
        for images in ([], [{"type": "image", "source": source}])
    ]
    assert counts[1] == counts[0] + 2


async def test_errors_have_anthropics_shape_and_the_limits_are_the_native_ones(start_server):
    server = await start_server(delay=0.001, api_key=["k"], max_turns=1, context=600)
    with pytest.raises(anthropic.AuthenticationError):
        await sdk(server).messages.create(**request("hi"))
    client = sdk(server, "k")
    assert (await client.models.list()).data[0].max_input_tokens == 600
    faults = {
        r"prompt is too long: 7\d\d tokens > 599 maximum": request("x" * 700),
        r"messages\[0\].content\[0\].source.type": request([{"type": "document", "source": {"type": "file"}}]),
        "fetches no URLs": request([{"type": "image", "source": {"type": "url", "url": "https://a.example/b.png"}}]),
        r"tools\[0\].name": request("hi", tools=[TOOL | {"name": "a b"}]),
        "mcp_servers": request("hi", extra_body={"mcp_servers": [{}]}),
    }
    for words, fields in faults.items():
        with pytest.raises(anthropic.BadRequestError, match=words) as refused:
            await client.messages.create(**fields)
        assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert (await client.messages.count_tokens(**without_limit(request("x" * 700)))).input_tokens > 700
    with pytest.raises(anthropic.APIStatusError, match="forward pass"):
        await streamed(client, **request("raise"))
    async with client.messages.stream(**request("go")):
        with pytest.raises(anthropic.RateLimitError):
            await client.messages.create(**request("hi"))
    await until(lambda: not server.backend.services.quota.busy)
    server.http.headers["authorization"] = "Bearer k"
    assert (await scrape(server))["errors_total anthropic rate_limit_exceeded"] == 1
