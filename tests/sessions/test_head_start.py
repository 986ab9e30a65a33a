"""The start of a reply is generated in the pause before its message is sent."""

import itertools

import pytest

from tests.support.servers import scrape, until
from tests.support.wire import Wire
from warmchat.engine.head_start import MAX_TOKENS
from warmchat.sessions.session_kv import cache_name
from warmchat.store.interface import SessionKey

SAMPLED = {"temperature": 9, "max_tokens": 80}


def ahead(server):
    head_start = server.generator.engine.head_start(cache_name(SessionKey("default", "s")))
    return len(head_start.choices) if head_start else 0


@pytest.fixture
async def server(start_server):
    return await start_server(no_read_ahead=False, disk_cache="16MB")


@pytest.mark.parametrize("seed", [{}, {"seed": 3}])
async def test_it_goes_out_while_the_engine_is_in_a_step_and_nothing_came_of_it_before(server, seed, monkeypatch):
    # With some seeds the reply ends before the pause.
    monkeypatch.setattr("warmchat.sessions.read_ahead.random_seed", itertools.count(3).__next__)
    wire, server.runner.pause_at = await Wire.open(server), 30
    await wire.send("prepare", content="go on", options=SAMPLED | seed)
    await until(lambda: server.runner.paused)
    assert not await server.stored("s") and (await scrape(server))["generated_tokens_total"] == 0
    assert not server.cache.device.index.nodes() and not server.cache.tiers.index.nodes()

    turn = await wire.start("go on", max_tokens=80, options=SAMPLED | seed)
    await wire.expect("delta")
    stored = await server.stored("s")
    assert len(stored.events[1].private["tokens"]) == 30
    server.runner.pause_at = None
    reply = await wire.done(turn)
    cold = await (await Wire.open(server, "cold")).turn("go on", options=stored.meta.running["options"])
    assert reply["content"] == cold["content"] == wire.text(turn)
    assert reply["usage"]["cached_tokens"] == reply["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("content", "changes"),
    [
        ("go on", {"seed": 4}),
        ("go on", {"temperature": 7}),
        ("go on", {"logprobs": 1}),
        ("go on", {"frequency_penalty": 2}),
        ("go on", {"max_tokens": 5}),
        ("go on", {"stop": ["e"]}),
        ("go on!", {}),
    ],
)
async def test_a_send_that_differs_gets_its_own_reply(server, content, changes):
    wire, options = await Wire.open(server), SAMPLED | {"seed": 3}
    await wire.send("prepare", content="go on", options=options)
    await until(lambda: ahead(server) == MAX_TOKENS)
    cold = await Wire.open(server, "cold")
    replies = [await each.turn(content, options=options | changes) for each in (wire, cold)]
    assert len({(each["content"], each["reason"], each["usage"]["completion_tokens"]) for each in replies}) == 1
    assert (
        len({repr([score for event in each.events for score in event.get("tokens", ())]) for each in (wire, cold)}) == 1
    )


async def test_a_short_reply_needs_no_step_and_the_next_turn_has_another_seed(server):
    wire = await Wire.open(server)
    await wire.send("prepare", content="say Hello", options={"max_tokens": 20})
    await until(lambda: ahead(server) == len("Hello") + 1)
    server.runner.pause_at = 1
    reply = await wire.turn("say Hello")
    server.runner.pause_at = None
    assert (reply["content"], reply["reason"]) == ("Hello", "stop")
    again = [await wire.turn("go on", parent="root", options=SAMPLED) for _ in range(2)]
    assert again[0]["content"] != again[1]["content"]


@pytest.mark.parametrize("work", ["another turn", "more typing", "leaving"])
async def test_it_gives_way(start_server, work):
    server = await start_server(no_read_ahead=False)
    wire, other, server.runner.pause_at = await Wire.open(server), await Wire.open(server, "other"), 10
    await wire.send("prepare", content="go on")
    await until(lambda: server.runner.paused)
    (sequence,) = server.sequences
    if work == "another turn":
        await other.start("say hi")
    elif work == "more typing":
        await wire.send("prepare", content="go on and on")
    else:
        await wire.socket.close()
    await until(lambda: not server.generator.engine._inbox.empty())
    server.runner.pause_at = None
    await until(lambda: sequence not in server.sequences)
    assert sequence.generated <= 12
    if work == "leaving":
        await until(lambda: not server.cache.device.unsent and not ahead(server))
