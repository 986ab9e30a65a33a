"""The server closes a reasoning block: at its budget, when asked, and when the model ends its reply inside it."""

import pytest

from tests.output.test_parsers import RESPONSE_TEMPLATE
from tests.sessions.test_head_start import ahead
from tests.sessions.test_recovery import resumed
from tests.support.chat_templates import TEMPLATES
from tests.support.proxy import Proxy
from tests.support.sdk import CALL, FUNCTION
from tests.support.servers import ServerProcess, until
from tests.support.thinker import ANSWER, SHORT_THOUGHT, Thinker
from tests.support.tokenizers import CHATML, bytes_only, for_transformers
from tests.support.wire import Wire
from warmchat.client import connect
from warmchat.output.formats.known import KNOWN_FORMATS
from warmchat.output.formats.markup import ReplyFormat
from warmchat.prompt.template.render import Template
from warmchat.protocol.options import Options
from warmchat.serving.load.assembly import assemble
from warmchat.serving.reasoning_limit import reasoning_budget

OPEN = len("<think>")
ROOMY = 2000
FORMATS = {format.name: format for format in KNOWN_FORMATS}


async def think(server, request="think", session="s", max_tokens=ROOMY, **options):
    return await (await Wire.open(server, session)).turn(request, max_tokens=max_tokens, options=options)


@pytest.mark.parametrize("name", ["Hermes", "Mistral", "Harmony", "Gemma 4"])
@pytest.mark.parametrize("options", [{}, {"json_schema": {"type": "object"}}, {"logprobs": 1}], ids=str)
async def test_at_the_budget_the_block_is_closed_in_the_familys_markup(start_server, name, options):
    server = await start_server(Thinker(format=FORMATS[name], thought="ab"), chat_template=TEMPLATES[name])
    wire = await Wire.open(server)
    reply = await wire.turn("think", max_tokens=ROOMY, options=options | {"reasoning_tokens": 80})
    assert (reply["content"], reply["reason"]) == (ANSWER, "stop")
    assert reply["reasoning"] == ("ab" * 40)[: 80 - len(FORMATS[name].reasoning[0])]
    if "logprobs" in options:
        assert sum(len(event.get("tokens", ())) for event in wire.events) == reply["usage"]["completion_tokens"]


async def test_nothing_is_computed_twice_and_the_usage_is_that_of_one_reply(start_server):
    server = await start_server(Thinker())
    usage = (await think(server, reasoning_tokens=50))["usage"]
    assert usage["cached_tokens"] == 0 and usage["completion_tokens"] == 50 + len(f"\n</think>{ANSWER}") + 1
    computed = sum(count for batch in server.runner.batches for _, count in batch)
    assert computed == usage["prompt_tokens"] + usage["completion_tokens"] - 1


@pytest.mark.parametrize("opened", ["", "<think>"], ids=["by the model", "by the template"])
async def test_a_budget_of_nothing_closes_the_block_as_it_opens(start_server, opened):
    server = await start_server(Thinker(), chat_template=CHATML.replace("assistant\n", f"assistant\n{opened}"))
    reply = await think(server, reasoning_tokens=0)
    assert reply["content"] == ANSWER and "reasoning" not in reply


async def test_neither_a_character_nor_the_models_own_closing_tag_is_cut(start_server):
    server = await start_server(Thinker(thought="龘"))
    for budget in (OPEN + 4, OPEN + 5, OPEN + 6):
        assert (await think(server, session=str(budget), reasoning_tokens=budget))["reasoning"] == "龘龘"
    reply = await think(server, "say <think>Hm</think>Yes", reasoning_tokens=OPEN + 5)
    assert (reply["reasoning"], reply["content"]) == ("Hm", "Yes")


async def test_a_call_that_has_begun_inside_the_block_is_not_cut(start_server):
    server = await start_server(chat_template=TEMPLATES["Hermes"])
    reply = await think(server, f"say <think>Hm{CALL}", reasoning_tokens=OPEN + 8, tools=[{"function": FUNCTION}])
    assert (reply["reasoning"], reply["content"], reply["reason"]) == ("Hm", "", "tool_calls")


async def test_speculation_and_a_head_start_change_nothing(start_server, tmp_path):
    expected = await think(await start_server(Thinker(thought="abc")), reasoning_tokens=41, draft_tokens=0)
    (runner := Thinker(thought="abc")).token_cost = 0.01
    server = await start_server(runner, no_read_ahead=False, data_dir=tmp_path / "other")
    drafted = await think(server, session="drafted", reasoning_tokens=41)
    assert drafted["usage"]["accepted_tokens"] > 20
    wire, options = await Wire.open(server), {"max_tokens": ROOMY, "reasoning_tokens": 41}
    await wire.send("prepare", content="think", options=options)
    await until(lambda: ahead(server) > 41)
    begun = await wire.turn("think", options=options)
    for reply in (drafted, begun):
        assert (reply["reasoning"], reply["content"]) == (expected["reasoning"], ANSWER)


@pytest.mark.parametrize(("context", "max_tokens"), [(4096, 200), (300, None)])
async def test_without_a_budget_the_answer_is_left_room(start_server, context, max_tokens):
    reply = await think(await start_server(Thinker(), context=context), max_tokens=max_tokens)
    assert (reply["content"], reply["reason"]) == (ANSWER, "stop") and len(reply["reasoning"]) > 80


@pytest.mark.parametrize(
    ("max_tokens", "given", "room", "expected"),
    [
        (100, None, 9000, 50),
        (3000, None, 9000, 1976),
        (8000, None, 99000, 6000),
        (None, None, 8000, 6000),
        (100, 500, 9000, 500),
        (32000, 10000, 1000, 500),
    ],
)
def test_the_budget(max_tokens, given, room, expected):
    assert reasoning_budget(Options(max_tokens=max_tokens, reasoning_tokens=given), room) == expected


async def test_an_end_token_inside_the_block_closes_it_once(start_server):
    server = await start_server(Thinker())
    reply = await think(server, "trail")
    assert (reply["reasoning"], reply["content"], reply["reason"]) == (SHORT_THOUGHT, ANSWER, "stop")
    reply = await think(server, "sulk", "other")
    assert (reply["reasoning"], reply["content"], reply["reason"]) == (SHORT_THOUGHT, "", "stop")
    asked = await think(server, "trail", "stopped", stop_token_ids=[server.runner._end])
    assert (asked["content"], asked["reason"]) == ("", "stop")


async def test_a_block_of_a_response_template_is_closed_too(start_server):
    runner = Thinker(format=ReplyFormat("", None, ("[muse]", "[/muse]")))
    tokenizer = for_transformers(bytes_only())
    tokenizer.response_template = RESPONSE_TEMPLATE
    server = await start_server(
        runner,
        lambda settings, *_: assemble(
            settings, tokenizer, Template(tokenizer, None), runner, 4096, "t", {"do_sample": False}
        ),
    )
    for request in ("think", "trail"):
        assert (await think(server, request, request, reasoning_tokens=30))["content"] == ANSWER


async def test_beams_take_no_budget(start_server):
    wire = await Wire.open(await start_server())
    refusal = await wire.refused("think", options={"beams": 2, "reasoning_tokens": 0})
    assert (refusal["code"], refusal["field"]) == ("unsupported", "options.reasoning_tokens")


async def test_answer_now_ends_the_reasoning_from_any_replica_and_is_harmless_later(start_server, redis_server):
    here, there = [await start_server(Thinker(0.005), redis_url=redis_server.url) for _ in "ab"]
    wire, other = await Wire.open(here), await Wire.open(there)
    for asker in (wire, other):
        turn = await wire.start("think", max_tokens=ROOMY, parent="root")
        while (await other.expect("delta"))["turn"] != turn:
            pass
        await asker.send("answer", turn=turn)
        reply = await wire.done(turn)
        assert reply["content"] == ANSWER and len(reply["reasoning"]) < ROOMY / 4
    await wire.send("answer", turn=turn)
    assert len((await wire.turn("think", options={"reasoning_tokens": 60, "max_tokens": 200}))["reasoning"]) > 40


@pytest.mark.parametrize("request_", ["think", "trail"])
async def test_a_reply_whose_block_is_closed_is_the_same_through_kills(tmp_path, request_):
    with ServerProcess(tmp_path, module="tests.support.thinker") as server:
        expected, wire = await think(server, request_, "reference", reasoning_tokens=150), await Wire.open(server)
        turn = await wire.start(request_, max_tokens=ROOMY, options={"reasoning_tokens": 150})
        for field in ("reasoning", "text"):
            while not any(event.get(field) for event in wire.events):
                await wire.receive()
            server.kill()
            server.start()
            wire = await resumed(server, wire)
        while wire.events[-1]["type"] != "turn.done":
            await wire.receive()
    reply = wire.events[-1]["message"]
    assert (reply["reasoning"], reply["content"], wire.text(turn)) == (expected["reasoning"], ANSWER, ANSWER)


async def test_answer_now_is_stored_so_the_server_that_takes_over_obeys_it(start_server):
    server = await start_server(Thinker(0.05))
    wire, long_prefill = await Wire.open(server), {"role": "system", "content": "x" * 3000}
    turn = await wire.start(messages=[long_prefill, {"role": "user", "content": "think"}], max_tokens=None)
    await wire.send("answer", turn=turn)
    while (await wire.expect("status")).get("done", 0) < 100:
        pass
    await server.stop()
    reply = await (await resumed(await start_server(Thinker()), wire)).done(turn)
    assert reply["content"] == ANSWER and "reasoning" not in reply


async def test_the_client_repeats_an_answer_now_that_was_lost(start_server):
    server = await start_server(Thinker(0.005))
    async with Proxy(server.port) as proxy, connect(proxy.url, "s") as chat:
        reply = await chat.send("think")
        await until(lambda: reply.reasoning)
        proxy.cut()
        await reply.answer_now()
        assert (await reply.result())["content"] == ANSWER and len(reply.reasoning) < 1000
