"""Conversations that outgrow their context. The parrot has one token for each byte."""

import asyncio
import itertools
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.client import Sessions
from warmchat.prompt.summaries import INTRODUCTION, REQUEST
from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.prompt.trimming import CLEARED
from warmchat.protocol.options import Options
from warmchat.sessions.inheritance import Inheritance
from warmchat.sessions.recent_path import recent_path
from warmchat.settings import Settings
from warmchat.store.interface import SessionKey

COMPACT = {"overflow": "compact"}
SYSTEM = {"role": "system", "content": "Be brief."}


def question(number, length=100):
    return f"Q{number:03} ".ljust(length, "x")


def tool_round(number, length=200):
    call = {"id": f"c{number}", "function": {"name": "f", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": f"R{number:03} ".ljust(length, "r")}
    return [{"role": "assistant", "tool_calls": [call]}, result]


async def idle(server, session="s"):
    """Until the session's idle work is done."""
    own = server.backend.sessions._open[SessionKey("default", session)]

    def is_done():
        reading = own._read_ahead._task
        return not (own.is_generating or own._upkeep.is_running or (reading and not reading.done()))

    await until(lambda: is_done() and server.generator.engine.is_idle)


async def summaries(server):
    return {each["id"]: each["summary"] for each in (await server.stored("s")).messages if "summary" in each}


async def until_compacted(server, wire, numbers):
    """Returns the first reply that had a summary."""
    for number in numbers:
        reply = await wire.turn(question(number), options=COMPACT)
        if "summary" in reply.get("window", {}):
            return reply
        await idle(server)
    raise AssertionError("no summary was used")


def computed(reply):
    return reply["usage"]["prompt_tokens"] - reply["usage"]["cached_tokens"]


@pytest.mark.parametrize("overflow", ["trim", "compact"])
@pytest.mark.parametrize("stays_connected", [True, False])
async def test_after_idle_time_the_turn_that_trims_is_warm(start_server, overflow, stays_connected):
    server, replies = await start_server(context=2048, no_read_ahead=False, kv_memory="6MB"), []
    wire = await Wire.open(server)
    await wire.turn(messages=[SYSTEM], reply=False)
    for number in range(24):
        replies.append(await wire.turn(question(number, 150), options={"overflow": overflow}))
        if not stays_connected:
            await wire.socket.close()
        await idle(server)
        wire = wire if stays_connected else await Wire.open(server)
    windows = [reply["window"] for reply in replies if "window" in reply]
    assert len({window["first"] for window in windows}) >= 3 and max(map(computed, replies)) < 200
    assert all(("summary" in window) == (overflow == "compact") for window in windows)
    assert server.runner.prompts[-1].count("Be brief.") == 1


async def test_what_was_dropped_stays_dropped_unless_the_context_changes(start_server, each_store):
    server = await start_server(context=1024, **each_store)
    wire = await Wire.open(server)
    await wire.turn(
        messages=[{"role": role, "content": question(0, 90)} for role in ["user", "assistant"] * 4], reply=False
    )
    replies = [await wire.turn("say a", max_tokens=count) for count in (4, 200, 4, 200)]
    assert [reply.get("dropped") for reply in replies] == [None, 4, 4, 4]
    assert (await wire.turn("say a", options={"overflow": "error"}, parent=replies[1]["id"])).get("dropped") is None
    await server.stop()
    for context, dropped in ((1024, 4), (4096, None)):
        server = await start_server(context=context, **each_store)
        assert (await (await Wire.open(server)).turn("say a", parent=replies[-1]["id"], max_tokens=1)).get(
            "dropped"
        ) == dropped
        await server.stop()


async def test_old_tool_results_give_way_in_large_steps(start_server):
    server = await start_server(context=2048)
    wire, replies = await Wire.open(server), []
    last = await wire.turn(messages=[SYSTEM, {"role": "user", "content": "Why?"}], reply=False)
    for number in range(10):
        replies.append(await wire.turn(messages=tool_round(number, 300), parent=last["id"]))
        last = {"id": replies[-1]["parent"]}
    prompt, cleared = server.runner.prompts[-1], replies[-1]["window"]["cleared"]
    assert prompt.count(CLEARED) == cleared and "Why?" in prompt and "R009" in prompt and "R000" not in prompt
    assert len({reply.get("window", {}).get("cleared") for reply in replies}) <= 4
    assert all(CLEARED not in each["content"] for each in (await server.stored("s")).messages)
    assert (await wire.refused(messages=tool_round(99, 3000)))["code"] == "context_overflow"


async def test_a_summary_is_stored_and_every_server_and_branch_uses_it(start_server, each_store):
    server = await start_server(context=2048, **each_store)
    wire = await Wire.open(server)
    reply = await until_compacted(server, wire, range(20))
    summary, prompt = (await summaries(server))[reply["window"]["summary"]], server.runner.prompts[-1]
    assert prompt.startswith(f"<|im_start|>user\n{INTRODUCTION}{summary}<|im_end|>") and "Q000" not in prompt
    assert any(event.get("amends") for event in wire.events)
    assert (await server.stored("s")).messages[0]["content"] == question(0)
    await server.stop()

    server = await start_server(context=2048, **each_store)
    wire = await Wire.open(server)
    assert (await wire.turn(parent=reply["parent"], options=COMPACT))["content"] == reply["content"]
    await idle(server)
    await Sessions(server.url).update_message("s", reply["window"]["summary"], summary="The cat is called Tom.")
    await wire.turn("say a", options=COMPACT)
    assert "called Tom." in server.runner.prompts[-1] and summary not in server.runner.prompts[-1]
    await wire.turn("say b")
    assert "called Tom." not in server.runner.prompts[-1]


async def test_a_summary_is_written_from_the_warm_cache_and_sees_no_later_message(start_server):
    server = await start_server(context=2048)
    wire, requests, next_token = await Wire.open(server), [], server.runner.script

    def script(tokens):
        if (text := server.runner._tokenizer.decode(tokens)).endswith("Notes:\n-"):
            requests.append((text, server.runner.batches[:]))
        return next_token(tokens)

    server.runner.script = script
    reply = await until_compacted(server, wire, range(20))
    text, batches = requests[0]
    prefill = list(itertools.takewhile(lambda batch: batch[0][1] > 1, batches[-2::-1]))
    assert sum(batch[0][1] for batch in prefill) < len(REQUEST) + 50
    messages = {each["id"]: each for each in (await server.stored("s")).messages}
    assert "Q000" in text and messages[reply["window"]["first"]]["content"] not in text


async def test_a_turn_that_comes_first_trims_and_the_summary_catches_up(start_server):
    server = await start_server(context=2048, delay=0.001)
    wire, busy = await Wire.open(server), await Wire.open(server, "busy")
    await server.backend.services.summarising.acquire()  # as if another session's summary took long
    for number in range(16):
        reply = await wire.turn(question(number), options=COMPACT)
    assert reply["dropped"] and "summary" not in reply["window"]
    server.backend.services.summarising.release()

    await until(lambda: any(each.request.is_background and each.generated > 3 for each in server.sequences))
    turn = await busy.start("go on", max_tokens=300)
    await busy.expect("delta")
    assert not any(each.request.is_background for each in server.sequences)
    await busy.done(turn)
    await idle(server)
    assert "summary" in (await wire.turn("say a", options=COMPACT))["window"]


async def test_an_interrupted_summary_is_the_same_as_one_written_in_peace(start_server, tmp_path):
    async def summary_of(is_disturbed):
        server = await start_server(context=2048, delay=0.001, data_dir=tmp_path / str(is_disturbed))
        wire, other = await Wire.open(server), await Wire.open(server, "other")
        history = [{"role": role, "content": question(n)} for n, role in enumerate(["user", "assistant"] * 5)]
        await wire.turn(messages=[*history, {"role": "user", "content": "say a"}], options=COMPACT)
        for length in (20, 60) * is_disturbed:
            await until(lambda least=length: any(each.generated > least for each in server.sequences))
            await other.turn("say b")
        await idle(server)
        return list((await summaries(server)).values())

    assert await summary_of(True) == await summary_of(False) != []


async def test_a_long_import_is_summarised_in_parts(start_server):
    server = await start_server(context=2048)
    wire = await Wire.open(server)
    history = [{"role": role, "content": question(n)} for n, role in enumerate(["user", "assistant"] * 20)]
    history[5:5] = [each for number in range(12) for each in tool_round(number)]
    history[0]["content"] = question(0, 9000)
    reply = await wire.turn(messages=[*history, {"role": "user", "content": "say a"}], options=COMPACT)
    await idle(server)
    following = await wire.turn("say b", options=COMPACT)
    assert "summary" in following["window"] and following["dropped"] >= reply["dropped"] > 40


async def test_a_summary_that_leaves_no_room_gives_way_to_the_message(start_server):
    server = await start_server(context=2048)
    wire = await Wire.open(server)
    reply = await until_compacted(server, wire, range(20))
    await idle(server)
    for name in await summaries(server):
        await Sessions(server.url).update_message("s", name, summary="s" * 1500)
    following = await wire.turn("y" * 1000, options=COMPACT)
    assert "summary" not in following["window"] and following["dropped"] >= reply["dropped"]


async def test_warming_the_next_trim_keeps_what_is_typed(start_server):
    server = await start_server(context=2048, no_read_ahead=False)
    wire = await Wire.open(server)
    history = [{"role": role, "content": question(n)} for n, role in enumerate(["user", "assistant"] * 5)]
    turn = await wire.start(messages=[*history, {"role": "user", "content": "say a"}], options=COMPACT)
    await wire.send("prepare", content="say typed", options=COMPACT | {"max_tokens": 20})
    await wire.done(turn)
    await asyncio.sleep(0.4)  # a pause in typing
    await idle(server)
    assert await summaries(server) and computed(await wire.turn("say typed", options=COMPACT)) == 0


STEPS = st.tuples(st.sampled_from(["ask", "ask", "tools", "system", "passage", "summary"]), st.integers(1, 300))


@settings(max_examples=40)
@given(st.lists(STEPS, min_size=8, max_size=30), st.sampled_from(["trim", "compact"]))
def test_the_recent_path_gives_the_whole_paths_prompt(steps, overflow):
    prompts = Parrot().load(Settings(context=900, kv_memory="1MB", disk_cache=0), None).prompts
    path, dropped = [], 0

    def add(**fields):
        path.append({"id": f"m{len(path)}", "parent": "", "turn": "", "content": "", **fields})

    def build(messages):
        return prompts.build(messages, Options(overflow=overflow), date(2030, 1, 1), TokenizerCache())

    for kind, size in steps:
        if kind == "summary" and path:
            replies = [each for each in path if each["role"] == "assistant"]
            replies[size % len(replies)]["summary"] = f"notes {size}"
        if kind in ("system", "passage"):
            add(
                role="system",
                content="s" * (size // 4),
                **{"inline": True, "ephemeral": True} if kind == "passage" else {},
            )
        if kind == "tools" and path and path[-2]["role"] == "user":
            for message in tool_round(size, size):
                add(**message)
        else:
            add(role="user", content="u" * size)
        add(role="assistant")
        recent, system = (
            recent_path(reversed(path), 900, uses_summaries=overflow == "compact"),
            Inheritance().after(path).system,
        )
        whole = build(path)
        assert build([each for each in path if each["id"] == system and each not in recent] + recent) == whole
        assert whole.dropped >= dropped
        dropped = whole.dropped
        path[-1] |= {"content": "a" * 40} | ({"window": whole.window, "dropped": dropped} if whole.window else {})
