"""Who waits when a model needs the memory of a busy one."""

import asyncio
import json
from contextlib import AsyncExitStack

import pytest
from websockets.asyncio.client import connect

from tests.api.openai.test_models import REQUESTS
from tests.support.servers import PATIENCE, until
from tests.support.wire import Wire

STEP_SECONDS = 0.02  # an endless reply then outlasts every wait in a test
B, C = {"model": "birds/b"}, {"model": "birds/c"}


async def endless_reply(server, session, **options):
    """Returns a function that ends it."""
    wire = await Wire.open(server, session)
    turn = await wire.start("go on", max_tokens=4000, options=options)
    await wire.expect("delta")

    async def end():
        await wire.send("cancel", turn=turn)
        assert (await wire.done(turn))["reason"] == "cancelled"

    return end


async def ask(server, session, options, stage="replies to end"):
    """Send the turn `t`, and return its socket once it waits in this stage."""
    wire = await Wire.open(server, session)
    await wire.start("who", turn="t", options=options)
    await reach(wire, stage)
    return wire


async def reach(wire, stage):
    async with asyncio.timeout(PATIENCE):
        while stage not in (await wire.expect("status"))["stage"]:
            pass


async def answer(wire):
    async with asyncio.timeout(PATIENCE):  # a turn that waits gets `status` frames, so its socket never times out
        return (await wire.done("t"))["content"]


async def who(server, session, **options):
    wire = await Wire.open(server, session)
    await wire.start("who", turn="t", options=options)
    return await answer(wire)


async def start_draining(server, end_first_reply):
    """Returns a turn that waits for the default model, and a function that ends the reply which keeps it busy."""
    end_second_reply = await endless_reply(server, "second")
    await end_first_reply()
    await until(lambda: not server.backend.models.is_loaded("birds/a"))
    return await ask(server, "held", {}, "has its turn"), end_second_reply


async def until_waiting_for_replies(server):
    """For a request that gets no `status` frames."""
    models = server.backend.models
    await until(lambda: any("replies" in each.progress[0] for each in (models._chat | models._embedding).values()))


async def test_a_busy_model_takes_new_turns_while_the_asker_must_wait_anyway(start_flock):
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply, asker = await endless_reply(server, "first"), await ask(server, "asker", B)
    assert await who(server, "late") == "birds/a" and server.flock.loads["birds/a"] == 1
    await end_reply()
    assert await answer(asker) == "birds/b"


async def test_a_model_that_is_never_idle_still_gives_way_and_then_returns(start_flock):
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply, asker = await endless_reply(server, "first"), await ask(server, "asker", B)
    held, end_reply = await start_draining(server, end_reply)
    await end_reply()
    assert [await answer(asker), await answer(held)] == ["birds/b", "birds/a"]
    assert server.flock.loads == {"birds/a": 2, "birds/b": 1}


@pytest.mark.parametrize("how", ["cancel", "interrupt", "disconnect", "responses socket", "/v1/embeddings", *REQUESTS])
async def test_nobody_waits_once_the_asker_has_gone(start_flock, monkeypatch, how):
    monkeypatch.setattr("warmchat.serving.pool.registry.load_embedder", lambda *given: server.flock.load(*given))
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply = await endless_reply(server, "first")
    async with AsyncExitStack() as on_leaving:
        if how.startswith("/"):
            body = REQUESTS.get(how, {"input": "who"}) | B
            on_leaving.callback(asyncio.create_task(server.http.post(how, json=body)).cancel)
        elif how == "responses socket":
            socket = await on_leaving.enter_async_context(connect(f"{server.url}/v1/responses", proxy=None))
            await socket.send(json.dumps({"type": "response.create", "input": "who"} | B))
        else:
            asker = await ask(server, "asker", B)
            if how == "cancel":
                on_leaving.push_async_callback(asker.send, "cancel", turn="t")
            elif how == "interrupt":
                on_leaving.push_async_callback(asker.start, "who", interrupt=True)
            else:
                on_leaving.callback(asker.drop)
        await until_waiting_for_replies(server)
        held, end_reply = await start_draining(server, end_reply)
    assert [await answer(held), await who(server, "late")] == ["birds/a"] * 2
    await end_reply()
    assert await who(server, "last") == "birds/a" and server.flock.loads["birds/a"] == 1


async def test_the_wait_lasts_until_the_last_asker_has_gone_and_a_prepare_is_no_asker(start_flock):
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply, askers = await endless_reply(server, "first"), [await ask(server, name, B) for name in "xy"]
    typist = await Wire.open(server, "typist")
    await typist.send("prepare", options=B)
    await typist.expect("status")
    held, _ = await start_draining(server, end_reply)
    for asker in askers:
        assert not server.backend.models.is_loaded("birds/a")
        await asker.send("cancel", turn="t")
        await asker.expect("error")
    assert await answer(held) == "birds/a" and (await typist.expect("error"))["code"] == "overloaded"


async def test_an_asker_for_a_third_model_gets_it_after_the_first_has_gone(start_flock):
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply, first = await endless_reply(server, "first"), await ask(server, "x", B)
    held, end_reply = await start_draining(server, end_reply)
    second = await ask(server, "y", C)
    first.drop()
    assert await answer(held) == "birds/a"
    await end_reply()
    assert await answer(second) == "birds/c" and "birds/b" not in server.flock.parrots


async def test_turns_that_waited_get_their_model_back_when_the_other_fails_to_load(start_flock):
    server = await start_flock(room=1, delay=STEP_SECONDS)
    end_reply, asker = await endless_reply(server, "first"), await ask(server, "x", {"model": "birds/fragile"})
    held, end_reply = await start_draining(server, end_reply)
    await end_reply()
    assert (await asker.expect("error"))["code"] == "model_unavailable" and await answer(held) == "birds/a"


async def test_a_model_takes_the_place_of_whichever_busy_one_falls_idle_first(start_flock):
    server = await start_flock(room=2, delay=STEP_SECONDS)
    await endless_reply(server, "first")
    end_reply, asker = await endless_reply(server, "other", **B), await ask(server, "asker", C)
    await end_reply()
    assert await answer(asker) == "birds/c" and sorted(server.flock.parrots) == ["birds/a", "birds/c"]


async def test_a_model_that_waits_for_replies_unloads_none_and_lets_a_smaller_one_load(start_flock):
    server = await start_flock(room=3, delay=STEP_SECONDS)
    await who(server, "earlier", **B)
    end_reply, asker = await endless_reply(server, "first"), await ask(server, "asker", {"model": "birds/large"})
    assert [await who(server, "x", **B), await who(server, "y", **C)] == ["birds/b", "birds/c"]
    await end_reply()
    assert await answer(asker) == "birds/large" and set(server.flock.loads.values()) == {1}
