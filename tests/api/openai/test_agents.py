"""What agents and other servers' clients send: extra fields, awkward schemas, and tools that are not functions."""

import asyncio
import json
import logging

import openai
import pytest

from tests.api.openai.test_responses import EVENT, TOOL, Line, connect, said
from tests.support.chat_templates import TEMPLATES
from tests.support.sdk import CALL, FUNCTION, sdk
from tests.support.servers import until
from warmchat.api.common import endpoint
from warmchat.api.openai.responses import socket as response_socket
from warmchat.sessions import completion_output

CHAT_TOOL = {"type": "function", "function": FUNCTION}
AWKWARD = {
    "pattern": {"type": "string", "pattern": "^(?!b).*$", "maxLength": 2},
    "uniqueItems": {"type": "array", "uniqueItems": True, "maxItems": 0},
    "format": {"type": "string", "format": "base64", "maxLength": 2},
    "propertyNames": {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": False},
    "oneOf": {"oneOf": [{"type": "boolean"}, {"enum": [True, None]}]},
}


def chat(client, text, **fields):
    return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}], **fields)


def call_of(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def test_other_servers_fields_are_read_or_ignored_and_an_unknown_one_is_logged_once(start_server, caplog):
    client = sdk(await start_server())
    harmless = {"client_metadata": {}, "cache_prompt": True, "keep_alive": "5m", "num_ctx": 9, "top_k": -1}
    harmless |= {"max_tokens": -1, "enable_thinking": False, "chat_template_kwargs": {"enable_thinking": False}}
    for _ in range(2):
        reply = await chat(client, "say hi", reasoning_effort="high", extra_body=harmless | {"next_month": 1})
        assert reply.choices[0].message.content == "hi"
    assert [record.field for record in caplog.records if "unknown field" in record.message] == ["next_month"]
    assert (await chat(client, "go", extra_body={"options": {"num_predict": 3}})).usage.completion_tokens == 3
    for fields in ({"repeat_penalty": 0}, {"guided_regex": "a+"}, {"mirostat": 2}):
        with pytest.raises(openai.BadRequestError) as refused:
            await chat(client, "hi", extra_body=fields)
        assert [refused.value.param] == list(fields)


@pytest.mark.parametrize("template", ["Hermes", "GLM"])
async def test_a_schema_is_enforced_as_far_as_it_can_be_unless_it_is_strict(start_server, template):
    client = sdk(await start_server(chat_template=TEMPLATES[template]))
    for keyword, schema in AWKWARD.items():
        parameters = {"type": "object", "properties": {"value": schema}, "required": ["value"]}
        tool = {"type": "function", "function": {"name": "odd", "parameters": parameters}}
        forced = await chat(
            client, "go", tools=[tool], tool_choice="required", reasoning_effort="none", parallel_tool_calls=False
        )
        assert set(json.loads(forced.choices[0].message.tool_calls[0].function.arguments)) == {"value"}
        wanted = {"type": "json_schema", "json_schema": {"name": "odd", "schema": schema}}
        json.loads(
            (await chat(client, "go", response_format=wanted, reasoning_effort="none")).choices[0].message.content
        )
        tool["function"]["strict"] = True
        with pytest.raises(
            openai.BadRequestError, match=f"of odd cannot be enforced: `{keyword}` at /properties/value"
        ):
            await chat(client, "go", tools=[CHAT_TOOL, tool])


async def test_arguments_stream_and_those_of_a_call_that_is_cut_off_are_never_valid(start_server):
    client = sdk(await start_server(delay=0.003))
    reply = f"say {call_of('weather', city='Llanfairpwllgwyngyll, Anglesey')}"
    for limit, reason in ((200, "tool_calls"), (len(reply) - 9, "length")):
        chunks = [
            chunk.choices[0]
            async for chunk in await chat(client, reply, tools=[CHAT_TOOL], max_tokens=limit, stream=True)
        ]
        pieces = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
        assert len(pieces) > 2 and [piece.function.name for piece in pieces if piece.id] == ["weather"]
        arguments = "".join(piece.function.arguments for piece in pieces)
        assert arguments == '{"city": "Llanfairpwllgwyngyll, Anglesey"' + "}" * (reason == "tool_calls")
        assert chunks[-1].finish_reason == reason
    stream = await client.responses.create(input=reply, tools=[TOOL], max_output_tokens=len(reply) - 9, stream=True)
    events = [event async for event in stream]
    assert "response.output_item.done" not in [event.type for event in events] and not events[-1].response.output


async def test_namespaced_and_custom_tools_work_and_hosted_ones_are_skipped(start_server):
    server = await start_server(delay=0.002, chat_template=TEMPLATES["Hermes"])
    client, patch = sdk(server), 'Replace "é"\nwith \\ and so on, at some length'
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "About the sky", "tools": [TOOL]},
        {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: X"}},
    ]
    question = f"say {call_of('sky.weather', city='Oslo')}\n{call_of('edit', input=patch)}".replace("\\u00e9", "é")
    events = [event async for event in await client.responses.create(input=question, tools=tools, stream=True)]
    first, (weather, edit) = events[-1].response, events[-1].response.output
    assert (weather.namespace, weather.name, edit.type, edit.input) == ("sky", "weather", "custom_tool_call", patch)
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert "".join(deltas) == patch and len(deltas) > 1
    assert all(words in server.runner.prompts[-1] for words in ("About the sky", "start: X"))
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "say done"} for item in first.output]
    history = [{"role": "user", "content": question}, *(item.model_dump(exclude_none=True) for item in first.output)]
    second = await client.responses.create(input=history + results, tools=tools, store=False)
    assert (
        second.output_text == "done" and second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    )


async def test_no_stream_stays_silent(start_server, monkeypatch):
    for module, name in (
        (completion_output, "TICK_SECONDS"),
        (endpoint, "QUIET_SECONDS"),
        (response_socket, "QUIET_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0.01)
    server = await start_server()
    server.runner.pause_at = 0
    asked = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    bodies = {"chat/completions": asked, "messages": asked, "responses": {"input": "hi", "stream": True}}
    try:
        for route, body in (bodies | {"completions": {"prompt": "hi", "stream": True}}).items():
            async with server.http.stream("POST", f"/v1/{route}", json=body) as answer:
                signs = (line async for line in answer.aiter_lines() if line in (": working", "event: ping"))
                assert [await anext(signs) for _ in range(3)]
        async with connect(sdk(server)) as connection:
            await connection.response.create(input="hi")
            assert [(await connection.recv()).type for _ in range(4)][1:] == ["response.in_progress"] * 3
    finally:
        server.runner.pause_at = None


async def test_requests_and_refusals_are_logged_without_their_text(start_server, caplog):
    client = sdk(await start_server())
    with caplog.at_level(logging.INFO, "warmchat"):
        await chat(client, "say secret")
        with pytest.raises(openai.BadRequestError):
            await chat(client, "hi", extra_body={"word_bias": {"secret": 999}})
    ended, refused = (record for record in caplog.records if record.message.startswith("A request"))
    assert (ended.route, ended.reason, ended.completion_tokens) == ("/v1/chat/completions", "stop", 7)
    assert 0 < ended.first_token_ms <= ended.total_ms
    assert (refused.status, refused.code, refused.field) == (400, "invalid_value", "word_bias")
    assert "secret" not in repr([vars(ended), vars(refused)])


class Steered(Line):
    async def until(self, kind):
        while (event := EVENT.validate_json(await asyncio.wait_for(self.connection.recv_bytes(), 30))).type != kind:
            assert event.type not in ("error", "response.steer.failed"), event
        return event

    async def steer(self, response, given):
        await self.connection.send({"type": "response.steer", "previous_response_id": response.id, "input": given})


@pytest.mark.parametrize("store", [True, False])
async def test_steering_ends_a_response_and_its_successor_has_the_input(start_server, store):
    server = await start_server(delay=0.005)
    async with connect(sdk(server)) as connection:
        line = Steered(connection)
        await connection.response.create(input="go", instructions="Mine", store=store)
        running = (await line.until("response.created")).response
        await line.until("response.output_text.delta")
        await line.steer(running, [{"type": "function_call_output", "call_id": "a", "output": "no"}])
        assert (await line.until("response.steer.failed")).error.code == "invalid_input"
        await line.steer(running, "say turned")
        assert (await line.until("response.steer.accepted")).steer.previous_response_id == running.id
        steered = (await line.until("response.incomplete")).response
        successor = (await line.until("response.completed")).response
        assert (steered.incomplete_details.reason, successor.previous_response_id) == ("steered", running.id)
        assert said(server) == ["Mine", "go", steered.output_text, "say turned"] and successor.output_text == "turned"


async def test_steering_waits_for_the_results_of_calls_that_have_begun(start_server):
    server = await start_server()
    server.runner.pause_at, server.runner.delay = 45, 0.002
    async with connect(sdk(server)) as connection:
        line = Steered(connection)
        await connection.response.create(input=f"say {CALL}", tools=[TOOL])
        running = (await line.until("response.created")).response
        call = (await line.until("response.output_item.added")).item
        await until(lambda: server.runner.paused)
        await line.steer(running, "say turned")
        accepted = await line.until("response.steer.accepted")
        server.runner.pause_at = None
        await line.until("response.completed")
        pending = await line.until("response.steer.pending")
        assert (pending.steer.id, pending.required_input[0].call_id) == (accepted.steer.id, call.call_id)
        result = pending.required_input[0].model_dump() | {"output": "cold"}
        assert (await line.ask([result], running)).output_text == "turned"
        assert said(server)[-2:] == ["cold", "say turned"]
