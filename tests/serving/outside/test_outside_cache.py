"""What a real llama-server reuses, for whom, and what it reads ahead."""

import asyncio

import pytest

from tests.serving.outside.test_outside_replies import only, prompt_of
from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.errors import StartupError

LETTERS = {"temperature": 0, "logit_bias": only("xyz")}
SECRET = "the quick brown fox jumps over a lazy dog " * 6
KEYS = ["ann=a", "bob=b"]


def cached(message):
    return message["usage"]["cached_tokens"]


async def test_sessions_that_take_turns_each_stay_warm(engine, start_over):
    server = await start_over(engine)
    wires = [await Wire.open(server, name) for name in "ab"]
    firsts = [await wire.turn(f"{number} {SECRET}", options=LETTERS) for number, wire in enumerate(wires)]
    for wire, first in zip(wires * 2, firsts, strict=False):
        usage = first["usage"]
        assert cached(await wire.turn("more", options=LETTERS)) >= usage["prompt_tokens"] + 19


async def test_the_cached_count_is_the_engines_own(engine, start_over):
    wire = await Wire.open(await start_over(engine))
    await wire.turn(SECRET, options=LETTERS)
    engine.kill()
    await asyncio.to_thread(engine.start)
    assert cached(await wire.turn("more", options=LETTERS)) == 0


async def test_identities_share_no_prefix(start_engine, start_over):
    server = await start_over(await start_engine(slots=1), api_key=KEYS)

    async def reused(token, session):
        return cached(await (await Wire.open(server, session, token=token)).turn(SECRET, options=LETTERS))

    assert [await reused("a", "1"), await reused("b", "2"), await reused("a", "3")] == [0, 0, 0]
    assert await reused("a", "4") == len(prompt_of(SECRET)) - 1


async def test_an_engine_that_would_mix_identities_is_refused(start_engine, start_over):
    engine = await start_engine(slots=1, cache_ram=64)
    try:
        server = await start_over(engine, api_key=KEYS)
    except StartupError as error:
        assert "--cache-ram 0" in str(error)
        return
    # This version leaves its cache in RAM alone when a slot is named.
    for token, text in ("a", SECRET), ("a", "no " * 90), ("b", "ok " * 90):
        await (await Wire.open(server, text[:2], token=token)).turn(text, options=LETTERS)
    assert cached(await (await Wire.open(server, token="b")).turn(SECRET, options=LETTERS)) < 10


async def test_replicas_with_identities_need_an_engine_each(engine, start_over, redis_server):
    with pytest.raises(StartupError, match=r"no cache salt.*--own-engine"):
        await start_over(engine, api_key=KEYS, redis_url=redis_server.url)
    await start_over(engine, api_key=KEYS, redis_url=redis_server.url, own_engine=True)


async def test_typed_text_is_read_ahead(engine, start_over):
    wire = await Wire.open(await start_over(engine, no_read_ahead=False))
    await wire.send("prepare", content=SECRET, options=LETTERS | {"max_tokens": 20})
    prompt = prompt_of(SECRET)
    await until(lambda: any(call["prompt"] == prompt for call in engine.relay.calls))
    await asyncio.sleep(0.2)
    message = await wire.turn(SECRET, options=LETTERS)
    assert cached(message) >= len(prompt) - 1
    assert message["content"] == (await wire.turn(SECRET, parent="root", options=LETTERS))["content"]


async def test_nothing_is_read_ahead_while_a_reply_runs(engine, start_over):
    server, relay = await start_over(engine, no_read_ahead=False), engine.relay
    talker, typist = await Wire.open(server, "talker"), await Wire.open(server, "typist")
    relay.hold_after(6)
    turn = await talker.start("hello", max_tokens=50, options=LETTERS)
    await talker.expect("delta")
    calls = len(relay.calls)
    await typist.send("prepare", content=SECRET)
    await until(lambda: server.generator.engine._prefetcher.waiting)
    await asyncio.sleep(0.1)
    assert len(relay.calls) == calls
    relay.release()
    await talker.done(turn)
    await until(lambda: any(call["prompt"][:40] == prompt_of(SECRET)[:40] for call in relay.calls))
