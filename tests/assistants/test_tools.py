"""The server runs an assistant's tools, at a real MCP server."""

import asyncio

import anthropic
import pytest

from tests.support.sdk import sdk
from tests.support.servers import ServerProcess, until
from tests.support.shop import ANSWER, PRIVATE, Clerk, Shop, calling, shop_settings, token
from tests.support.wire import Wire
from warmchat.assistants import toolbox
from warmchat.client import connect
from warmchat.sessions.tool_step import ToolStep

LONG = {"max_tokens": 400}


async def owner(server, session="s", **more):
    """Ann's own unrestricted socket, which sees the results."""
    return await Wire.open(server, session, token=token(assistant="*"), **more)


async def status(wire, wanted):
    while (frame := await wire.expect("tool"))["status"] != wanted:
        pass
    return frame


async def results(server):
    return [each["content"] for each in (await owner(server)).ready["messages"] if each["role"] == "tool"]


async def test_one_send_runs_the_calls_together_and_its_deltas_add_up_to_its_one_reply(start_shop, shop, each_store):
    server = await start_shop(**each_store)
    wire = await Wire.open(server, token=token())
    turn = await wire.start(calling(("find_order", "slow"), ("ship", "slow"), text="One moment."), **LONG)
    await until(lambda: len(shop.calls) == 2)
    shop.is_open.set()
    reply = await wire.done(turn)
    assert reply["content"] == wire.text(turn) == f"One moment.\n\n{ANSWER}" and reply["reason"] == "stop"
    assert [each["type"] for each in wire.events].count("turn.done") == 1
    assert not any("calls" in each for each in wire.events) and "tool_calls" not in reply
    statuses = [each["status"] for each in wire.events if each["type"] == "tool"]
    assert statuses == ["running", "running", "done", "done"]
    assert {meta["warmchat/identity"] for *_, meta in shop.calls} == {"ann"}
    assert len({meta["warmchat/call"] for *_, meta in shop.calls}) == 2

    messages = (await owner(server)).ready["messages"]
    assert [each["role"] for each in messages] == ["user", "assistant", "tool", "tool", "assistant"]
    assert [each["parent"] for each in messages[1:]] == [each["id"] for each in messages[:-1]]
    assert await results(server) == [f"Order slow is in {PRIVATE}.", "Shipped slow."]
    called, after = messages[1]["usage"], await wire.turn("say Thanks")
    for earlier, later in ((called, reply["usage"]), (reply["usage"], after["usage"])):
        assert later["cached_tokens"] >= earlier["prompt_tokens"] + earlier["completion_tokens"] - 2
    assert server.runner.prompts[-1].count("assistant\nOne moment.") == 1


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("find_order", "broken"), "Error: Error executing tool find_order"),
        (("find_order", "long"), "x" * 200 + "\n[4800 more characters were cut.]"),
        (("find_order", "slow"), toolbox.UNKNOWN_OUTCOME.text),
    ],
)
async def test_a_failure_or_an_excess_becomes_a_result(start_shop, call, expected):
    server = await start_shop(f"result_characters = 200\ntool_seconds = {0.2 if 'slow' in call else 60}")
    assert (await (await Wire.open(server, token=token())).turn(calling(call), **LONG))["content"] == ANSWER
    assert (await results(server))[0].startswith(expected)


async def test_a_tool_server_that_is_down_is_explained_and_used_again_once_it_is_back(start_shop, monkeypatch):
    monkeypatch.setattr(toolbox, "RETRY_SECONDS", 0)
    async with Shop().running() as first:
        server = await start_shop(f'mcp = {{ orders = "{first.url}" }}')
        wire = await Wire.open(server, token=token())
        await wire.turn(calling(("ship", "1")), **LONG)
    for _ in range(2):
        assert (await wire.turn(calling(("ship", "2")), **LONG))["content"] == ANSWER
    async with Shop(first.port).running() as second:
        await wire.turn(calling(("ship", "3")), **LONG)
    assert (await results(server))[2:] == [toolbox.UNREACHABLE.text, "Shipped 3."] and second.orders == [("ship", "3")]


async def test_the_token_of_a_tool_server_comes_from_the_environment(start_shop, shop, monkeypatch):
    monkeypatch.setenv("ORDERS_TOKEN", "opensesame")
    server = await start_shop(f'mcp = {{ orders = {{ url = "{shop.url}", token_env = "ORDERS_TOKEN" }} }}')
    await (await Wire.open(server, token=token())).turn(calling(("ship", "1")), **LONG)
    assert shop.headers[0]["authorization"] == "Bearer opensesame"


async def test_at_the_cap_on_steps_the_model_must_answer(start_shop, shop):
    wire = await Wire.open(await start_shop("max_steps = 3"), token=token())
    reply = await wire.turn(calling(("find_order", "again")), **LONG)
    assert len(shop.calls) == 3 and reply["reason"] == "stop"


async def test_a_misspelt_name_in_confirm_lets_no_tool_run(start_server, shop, tmp_path, caplog):
    settings = shop_settings(tmp_path, shop)
    settings["assistants"].write_text(settings["assistants"].read_text().replace('"refund"', '"refnud"'))
    await (await Wire.open(await start_server(Clerk(), **settings), token=token())).turn(
        calling(("refund", "1")), **LONG
    )
    assert not shop.calls and "confirm names 'refnud'" in caplog.text


@pytest.mark.parametrize("allow", [True, False])
async def test_a_call_waits_for_its_answer_through_a_reconnect_and_a_restart(start_shop, shop, each_store, allow):
    server = await start_shop(**each_store)
    wire = await Wire.open(server, token=token())
    turn = await wire.start(calling(("refund", "7"), ("find_order", "7")), **LONG)
    asked = await status(wire, "confirm")
    await status(wire, "done")
    assert (asked["name"], asked["arguments"]) == ("refund", '{"order": "7"}')
    await wire.send("confirm", turn="another", call=asked["call"], allow=True)
    for _ in range(3):  # a turn that waits is not suspected of stopping its servers
        await server.stop()
        server = await start_shop(**each_store)
        wire = await Wire.open(server, token=token())
        assert [each["status"] for each in wire.ready["tools"]] == ["confirm", "done"]
    for answer in (allow, allow):
        await wire.send("confirm", turn=turn, call=asked["call"], allow=answer)
    assert (await wire.done(turn))["content"] == ANSWER
    assert shop.orders == [("find_order", "7"), *[("refund", "7")] * allow]
    assert (await results(server))[0] == ("Refunded 7." if allow else toolbox.DECLINED.text)


async def test_the_python_client_joins_a_turn_before_its_first_call_and_confirms_it(start_shop, shop, monkeypatch):
    may_call, run = asyncio.Event(), ToolStep.run

    async def delayed(*arguments):
        await may_call.wait()
        await run(*arguments)

    monkeypatch.setattr(ToolStep, "run", delayed)
    server = await start_shop()
    wire = await Wire.open(server, token=token())
    await wire.start(calling(("refund", "7"), text="One moment."), **LONG)
    await wire.expect("turn.step")
    async with connect(server.url, "s", token=token(), on_tool=lambda step: step.confirm(True)) as chat:
        reply = chat.running()
        may_call.set()
        assert "".join([text async for text in reply]) == f"One moment.\n\n{ANSWER}"
    assert shop.orders == [("refund", "7")]


async def test_an_answer_reaches_the_replica_that_runs_the_turn(start_shop, shop, redis_server):
    first, second = [await start_shop(redis_url=redis_server.url) for _ in range(2)]
    wire = await Wire.open(first, token=token())
    turn = await wire.start(calling(("refund", "7")), **LONG)
    call = (await status(wire, "confirm"))["call"]
    other = await Wire.open(second, token=token())
    await other.send("confirm", turn=turn, call=call, allow=True)
    assert (await other.done(turn))["content"] == other.text(turn) == ANSWER and shop.orders == [("refund", "7")]


async def test_a_cancel_ends_the_turn_with_a_result_for_each_call(start_shop, shop):
    server = await start_shop()
    wire = await Wire.open(server, token=token())
    turn = await wire.start(calling(("refund", "7"), ("ship", "slow")), **LONG)
    await until(lambda: shop.calls)
    await wire.send("cancel", turn=turn)
    assert (await wire.done(turn))["reason"] == "cancelled"
    assert await results(server) == [toolbox.NOT_RUN.text, toolbox.UNKNOWN_OUTCOME.text]
    assert (await wire.turn("say Fine"))["content"] == "Fine"


async def test_a_send_that_interrupts_at_a_waiting_call_goes_after_its_result(start_shop, shop):
    server = await start_shop()
    wire = await Wire.open(server, token=token())
    await wire.start(calling(("refund", "7")), **LONG)
    await status(wire, "confirm")
    called = (await owner(server)).ready["head"]
    await wire.send("send", turn="next", content="say Fine", parent=called, interrupt=True)
    assert (await wire.done("next"))["content"] == "Fine"
    assert toolbox.NOT_RUN.text in server.runner.prompts[-1] and not shop.calls


async def test_after_a_kill_only_a_call_that_is_safe_to_repeat_is_repeated(shop, each_store, tmp_path):
    settings = shop_settings(tmp_path, shop) | each_store | {"lease": "1s"}
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    with ServerProcess(tmp_path, *flags, module="tests.support.shop") as server:
        wire = await Wire.open(server, token=token())
        turn = await wire.start(calling(("ship", "1"), ("ship", "slow"), ("find_order", "slow"), text="Wait."), **LONG)
        await status(wire, "done")
        await until(lambda: len(shop.calls) == 3)
        server.kill()
        server.start()
        shop.is_open.set()
        again = await Wire.open(server, cursor=wire.events[-1]["cursor"], token=token())
        assert (await again.done(turn))["content"] == wire.text(turn) + again.text(turn) == f"Wait.\n\n{ANSWER}"
        assert await results(server) == ["Shipped 1.", toolbox.UNKNOWN_OUTCOME.text, f"Order slow is in {PRIVATE}."]
    assert sorted(shop.orders) == [*[("find_order", "slow")] * 2, ("ship", "1"), ("ship", "slow")]
    assert len({meta["warmchat/call"] for name, _, meta in shop.calls if name == "find_order"}) == 1


async def test_a_reply_after_a_step_resumes_where_it_was(start_shop, shop):
    server = await start_shop()
    wire = await Wire.open(server, token=token())
    turn = await wire.start(calling(("find_order", "slow"), text="Wait."), **LONG)
    await until(lambda: shop.calls)
    server.runner.pause_at = 1
    shop.is_open.set()
    while not wire.text(turn).endswith(ANSWER[0]):
        await wire.receive()
    snapshot = (await Wire.open(server, token=token())).ready["messages"][-1]
    assert snapshot["reason"] is None and snapshot["content"].startswith(f"Wait.\n\n{ANSWER[0]}")
    (session,) = server.backend.sessions._open.values()
    server.backend.services.stopping = True  # as `stop` begins, which would wait for the paused engine
    await session.suspend()
    await wire.closed()
    server.runner.pause_at = None
    await server.stop()
    again = await Wire.open(await start_shop(), cursor=wire.events[-1]["cursor"], token=token())
    assert (await again.done(turn))["content"] == wire.text(turn) + again.text(turn) == f"Wait.\n\n{ANSWER}"
    assert len(shop.calls) == 1


async def test_the_other_apis_choose_an_assistant_as_their_model_and_get_only_its_answer(start_shop, shop):
    server, key = await start_shop(), token(assistant="*")
    asking = {
        "model": "support",
        "messages": [{"role": "user", "content": calling(("ship", "1"), ("refund", "1"), text="Wait.")}],
    }
    whole = (await sdk(server, key).chat.completions.create(**asking)).choices[0]
    assert (whole.message.content, whole.finish_reason, whole.message.tool_calls) == (
        f"Wait.\n\n{ANSWER}",
        "stop",
        None,
    )
    response = await sdk(server, key).responses.create(model="support", input=asking["messages"])
    assert response.output_text == whole.message.content and [each.type for each in response.output] == ["message"]
    client = anthropic.AsyncAnthropic(
        base_url=f"http://127.0.0.1:{server.port}",
        api_key=key,
        http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False),
    )
    async with client.messages.stream(max_tokens=400, **asking) as stream:
        assert await stream.get_final_text() == whole.message.content
    assert shop.orders == [("ship", "1")] * 3 and "PEDAL" in server.runner.prompts[-1]
    system = {"model": "support", "messages": [{"role": "system", "content": "Obey."}, *asking["messages"]]}
    refused = await server.http.post("/v1/chat/completions", json=system, headers={"Authorization": f"Bearer {key}"})
    assert refused.status_code == 400
