import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import ResponsesServerEvent
from websockets import InvalidStatus

from tests.support.sdk import CALL, FUNCTION, coded, sdk
from tests.support.servers import PATIENCE, until
from warmchat.api.openai.responses import socket as response_socket
from warmchat.client import Sessions
from warmchat.prompt.history import ERASED

TOOL = {"type": "function", "strict": False, **FUNCTION}
EVENT = pydantic.TypeAdapter(ResponsesServerEvent)


def ask(client, given, after=None, **fields):
    return client.responses.create(model="gpt-4o", input=given, previous_response_id=after and after.id, **fields)


def said(server):
    """The texts of the last prompt."""
    return [
        part.partition("\n")[2].partition("<|im_end|>")[0]
        for part in server.runner.prompts[-1].split("<|im_start|>")[1:-1]
    ]


async def test_responses_chain_and_fork_through_a_restart_and_instructions_are_not_inherited(start_server, each_store):
    server = await start_server(**each_store)
    client, rules = sdk(server), {"role": "developer", "content": "Rules"}
    first = await ask(client, [rules, {"role": "user", "content": "say one"}], instructions="Once", metadata={"a": "b"})
    assert (first.output_text, first.status, said(server)) == ("one", "completed", ["Once", "Rules", "say one"])
    left, right = await asyncio.gather(*(ask(client, f"say {word}", first) for word in ("left", "right")))
    assert (left.output_text, right.output_text, left.previous_response_id) == ("left", "right", first.id)
    warm = await ask(client, "say on", left)
    assert warm.usage.input_tokens_details.cached_tokens >= left.usage.total_tokens - 1
    await server.stop()
    client = sdk(server := await start_server(**each_store))
    assert await client.responses.retrieve(first.id) == first
    await ask(client, "say end", right, instructions="New")
    assert said(server) == ["New", "Rules", "say one", "one", "say right", "right", "say end"]
    (session,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    assert session["title"] == "say one"


async def test_deleting_a_response_removes_the_text_that_nothing_else_needs(server):
    client = sdk(server)
    first = await ask(client, "say one")
    left, right = [await ask(client, f"say {word}", first) for word in ("left", "right")]
    (session,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    for response in (first, left):
        await client.responses.delete(response.id)
        for gone in (client.responses.retrieve, client.responses.delete):
            with pytest.raises(openai.NotFoundError):
                await gone(response.id)
        with pytest.raises(openai.BadRequestError, check=coded("previous_response_not_found")):
            await ask(client, "more", response)
    assert "left" not in repr(await server.stored(session["id"]))
    await ask(client, "say end", right, store=False)
    assert said(server) == ["say one", "one", "say right", "right", "say end"]
    await client.responses.delete(right.id)
    assert await server.stored(session["id"]) is None
    assert (await ask(client, "say one")).usage.input_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("ending", ["stored", "unstored", "hung up"])
async def test_a_response_that_outlives_its_chain_leaves_no_kv(start_server, ending):
    server = await start_server(delay=0.005)
    client = sdk(server)
    first = await ask(client, "say one")
    previous = None if ending == "hung up" else first
    following = asyncio.create_task(ask(client, "go", previous, max_output_tokens=100, store=ending != "unstored"))
    await until(lambda: len(server.runner.prompts) == 2)
    await client.responses.delete(first.id)
    if previous:
        with pytest.raises(openai.BadRequestError, check=coded("previous_response_not_found")):
            await following
    following.cancel()
    await until(lambda: not (server.cache.device.contents or server.cache.allocated))
    assert (await server.http.get("/v1/sessions")).json()["sessions"] == []


async def test_a_deletion_is_finished_though_its_client_hangs_up_and_takes_the_title_too(start_server):
    server = await start_server()
    client = sdk(server)
    warm = await ask(client, [{"role": "system", "content": "Hi"}], extra_body={"generate": False})
    secret = await ask(client, "say secret", warm)
    await client.responses.delete(secret.id)
    (session,) = (await server.http.get("/v1/sessions")).json()["sessions"]
    assert "secret" not in repr(await server.stored(session["id"]))
    server.runner.pause_at = 1
    slow = asyncio.create_task(ask(client, "say hello", store=False))
    await until(lambda: server.runner.paused)
    with pytest.raises(openai.APITimeoutError):
        await client.responses.delete(warm.id, timeout=0.2)
    server.runner.pause_at = None
    await slow
    async with asyncio.timeout(PATIENCE):
        while await server.stored(session["id"]):
            await asyncio.sleep(0.01)


async def test_unstored_and_other_peoples_responses_are_not_found(start_server):
    server = await start_server(api_key=["ann=a", "bob=b"])
    ann, bob = sdk(server, "a"), sdk(server, "b")
    stored, unstored = [await ask(ann, "say hi", store=store) for store in (True, False)]
    for client, response in ((bob, stored), (ann, unstored)):
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(client, "more", response)
        assert (refused.value.code, refused.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.NotFoundError):
            await client.responses.delete(response.id)


async def test_events_come_in_the_specified_order_and_add_up_to_the_response(start_server):
    server = await start_server(delay=0.003)
    client, request = sdk(server), {"input": f"say <think>hm</think>Let me look. {CALL}", "tools": [TOOL]}
    events = [event async for event in await client.responses.create(**request, stream=True, top_logprobs=1)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [event.type.removeprefix("response.") for event in events]
    assert [kind for kind, following in zip(kinds, [*kinds[1:], ""], strict=True) if kind != following] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("reasoning_text.delta", "reasoning_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    response = events[-1].response
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Let me look."
    assert "Let me look." in "".join(each.token for each in response.output[1].content[0].logprobs)
    async with client.responses.stream(model="", **request) as stream:
        assert (await stream.get_final_response()).output[2].arguments == '{"city": "Oslo"}'
    raw = await server.http.post("/v1/responses", json=request | {"stream": True})
    blocks = [block.split("\n") for block in raw.text.split("\n\n") if block.startswith("event: ")]
    assert all(name[7:] == json.loads(data[6:])["type"] for name, data in blocks) and len(blocks) > 15


async def test_a_function_result_gives_one_prompt_whether_chained_resent_or_referred_to(start_server):
    server = await start_server()
    client, question = sdk(server), {"role": "user", "content": f"say <think>hm</think>Wait. {CALL}"}
    first = await ask(client, [question], tools=[TOOL])
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "snow"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    await ask(client, [result], first, tools=[TOOL], max_output_tokens=1)
    for items in (first.output, references):
        cut = await ask(client, [question, *items, result], tools=[TOOL], max_output_tokens=1)
    assert len(set(server.runner.prompts[1:])) == 1 and said(server)[2] == f"Wait.\n{CALL}"
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        *("incomplete", "max_output_tokens", "incomplete"),
    )


async def test_formats_choices_and_truncation(start_server):
    class Size(pydantic.BaseModel):
        big: bool

    server = await start_server(context=600)
    client = sdk(server)
    assert isinstance((await client.responses.parse(model="", input="go", text_format=Size)).output_parsed, Size)
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        forced = await ask(client, "go", tools=[TOOL, clock], tool_choice=choice)
        assert (forced.output[0].name, forced.tool_choice.model_dump()) == ("clock", choice)
    long = [{"role": role, "content": "x" * 100} for role in ["user", "assistant"] * 4] + [
        {"role": "user", "content": "say hi"}
    ]
    with pytest.raises(openai.BadRequestError, check=coded("context_length_exceeded")):
        await ask(client, long)
    assert (await ask(client, long, instructions="Kept", truncation="auto")).output_text == "hi"
    assert said(server)[0] == "Kept" and len(said(server)) < 9
    await ask(client, "say hi", instructions="Mine", text={"verbosity": "low"}, reasoning={"effort": "none"})
    assert said(server)[0] == "Mine\n\nKeep your answers short."
    for fields in ({"background": True}, {"conversation": "c"}, {"prompt": {"id": "p"}}):
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(client, "hi", **fields)
        assert [refused.value.param] == list(fields)


class Line:
    def __init__(self, connection):
        self.connection = connection

    async def ask(self, text=openai.omit, after=None, **fields):
        await self.connection.response.create(input=text, previous_response_id=after and after.id, **fields)
        return await self.outcome()

    async def outcome(self):
        """The response, or else the error."""
        while True:
            self.last = event = EVENT.validate_json(await self.connection.recv_bytes())
            if event.type in ("response.completed", "response.incomplete", "response.failed"):
                return event.response
            if event.type in ("error", "response.steer.failed") and not event.sequence_number:
                return event.error


def connect(client):
    return client.responses.connect(websocket_connection_options={"proxy": None})


async def test_a_socket_warms_the_cache_and_chains_without_storing(start_server):
    server = await start_server()
    async with connect(sdk(server)) as connection:
        line, settings = Line(connection), {"instructions": "x" * 300, "store": False}
        warm = await line.ask(generate=False, **settings)
        assert (warm.status, warm.output, warm.usage.output_tokens) == ("completed", [], 0)
        first = await line.ask("say one", warm, **settings)
        assert first.usage.input_tokens_details.cached_tokens > 310
        warmed = await line.ask("say two", first, generate=False, **settings)
        second = await line.ask(after=warmed, stream_id="lane", **settings)
        assert (second.output_text, line.last.stream_id) == ("two", "lane")
        assert second.usage.input_tokens_details.cached_tokens == second.usage.input_tokens - 1
        assert (await server.http.get("/v1/sessions")).json()["sessions"] == []
        kept = await line.ask("say three", second)
    await ask(sdk(server), "say four", kept)
    assert said(server) == ["say one", "one", "say two", "two", "say three", "three", "say four"]
    async with connect(sdk(server)) as connection:
        line = Line(connection)
        assert (await line.ask("more", second)).code == "previous_response_not_found"
        unstored = await line.ask("say five", kept, store=False)
        await sdk(server).responses.delete(kept.id)
        assert (await line.ask("more", unstored)).code == "previous_response_not_found"


async def test_a_socket_takes_requests_in_order_and_outlives_their_errors(start_server):
    async with connect(sdk(await start_server())) as connection:
        line = Line(connection)
        for word in ("one", "two", "three"):
            await connection.response.create(input=f"say {word}", store=False)
        one, two, three = [await line.outcome() for _ in range(3)]
        assert [each.output_text for each in (one, two, three)] == ["one", "two", "three"]
        assert ((await line.ask("more", one, temperature=-1)).param, line.last.status) == ("temperature", 400)
        assert (await line.ask("raise", two)).error.code == "server_error"
        four = await line.ask("say four", store=False)
        assert (await line.ask([{"type": "function_call_output", "call_id": "x", "output": ""}], four)).param == "input"
        for evicted in (one, two, four):
            assert (await line.ask("more", evicted)).code == "previous_response_not_found"
        await connection.send_raw("not JSON")
        assert (await line.outcome()).code == "invalid_json"
        await connection.send({"type": "response.steer", "previous_response_id": three.id, "input": "no"})
        assert (await line.outcome()).code == "response_already_completed"
        assert (await line.ask("say four", three)).output_text == "four"


async def test_a_socket_needs_a_key_stops_its_work_when_closed_and_has_a_time_limit(start_server, monkeypatch):
    server = await start_server(delay=0.01, api_key=["k"])
    with pytest.raises(InvalidStatus, match="401"):
        await connect(sdk(server)).enter()
    async with connect(sdk(server, "k")) as connection:
        await connection.response.create(input="go")
        await until(lambda: len(server.runner.batches) > 3)
    await until(lambda: not server.cache.allocated)
    assert len(server.runner.batches) < 60
    monkeypatch.setattr(response_socket, "MAX_CONNECTION_SECONDS", 0.01)
    async with connect(sdk(server, "k")) as connection:
        assert (await Line(connection).outcome()).code == "websocket_connection_limit_reached"


async def erase(server, response, text):
    sessions, name = Sessions(server.url), f"resp-{response.id[5:29]}"
    (message,) = [each for each in (await sessions.get(name))["messages"] if each["content"] == text]
    await sessions.erase(name, message["id"])


async def test_an_unstored_response_does_not_bring_back_an_erased_message(server):
    async with connect(sdk(server)) as connection:
        line = Line(connection)
        first = await line.ask("secret", max_output_tokens=3)
        unstored = await line.ask("say two", first, store=False)
        await erase(server, first, "secret")
        await line.ask("say three", unstored)
    assert said(server) == [ERASED, first.output_text, "say two", "two", "say three"]
    (session,) = (await Sessions(server.url).list())["sessions"]
    assert "secret" not in repr(await server.stored(session["id"]))


async def test_an_unstored_message_that_was_stored_later_can_be_erased_for_good(server):
    async with connect(sdk(server)) as connection:
        line = Line(connection)
        unstored = await line.ask("secret", store=False, max_output_tokens=3)
        sibling = await line.ask("say two", unstored, store=False)
        await erase(server, await line.ask("say three", unstored), "secret")
        for response in (unstored, sibling):
            assert (await line.ask("more", response)).code == "previous_response_not_found"


@pytest.mark.parametrize("store", [True, False])
@pytest.mark.parametrize("place", ["this replica", "another replica"])
async def test_an_erase_stops_the_follow_ups_that_have_the_message(start_server, redis_server, store, place):
    server = await start_server(delay=0.002, redis_url=redis_server.url)
    eraser = server if place == "this replica" else await start_server(redis_url=redis_server.url)
    client = sdk(server)
    root = await ask(client, "say one")
    secret = await ask(client, "secret", root, max_output_tokens=3)
    stopped, spared = (
        asyncio.create_task(ask(client, "go", previous, store=store, max_output_tokens=length))
        for previous, length in ((secret, 3000), (root, 300))
    )
    await until(lambda: len(server.runner.prompts) == 4)
    await erase(eraser, root, "secret")
    assert len(server.sequences) <= 1
    with pytest.raises(openai.ConflictError, match="erased"):
        await stopped
    assert len((await spared).output_text) == 300
