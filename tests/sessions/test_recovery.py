"""Replies that outlive their server or their store."""

import asyncio
import resource
import shutil
import sys

import httpx
import pytest

from tests.support.parrot import Parrot
from tests.support.servers import ServerProcess, scrape
from tests.support.wire import Wire
from warmchat.output.detokenizer import Detokenizer
from warmchat.store.interface import StoreUnavailable

LONG = {"max_tokens": 800, "options": {"temperature": 6, "seed": 4, "stop": "zzzzzzzz"}}


def parrot_process(folder, store):
    return ServerProcess(
        folder, *(["--redis-url", store["redis_url"], "--lease", "1s"] if store else []), module="tests.support.parrot"
    )


async def undisturbed(server):
    reply = await (await Wire.open(server, "reference")).turn("talk", **LONG)
    assert reply["reason"] == "length"
    return reply["content"]


async def some_way_in(wire):
    turn = await wire.start("talk", **LONG)
    while len(wire.text(turn)) < 20:
        await wire.receive()
    return turn


async def resumed(server, wire):
    await wire.closed()
    again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
    assert again.ready["resumed"]
    again.events = wire.events
    return again


async def test_a_reply_resumes_exactly_through_a_kill_and_a_clean_stop(tmp_path, each_store):
    with parrot_process(tmp_path, each_store) as server:
        expected, wire = await undisturbed(server), await Wire.open(server)
        turn = await some_way_in(wire)
        server.kill()
        server.start()
        wire = await resumed(server, wire)
        await wire.expect("delta")
        server.process.terminate()
        assert (await wire.closed()).code == 1012
        assert server.process.wait(30) == 0
        server.start()
        wire = await resumed(server, wire)
        reply = await wire.done(turn)
    assert reply["content"] == wire.text(turn) == expected
    assert reply["usage"]["completion_tokens"] == 800
    assert [event["seq"] for event in wire.events] == list(range(1, len(wire.events) + 1))
    assert "Traceback" not in server.log.read_text()


async def test_a_turn_that_kills_the_server_is_tried_alone_then_failed_and_others_survive(tmp_path):
    with parrot_process(tmp_path, {}) as server:
        expected, bystander = await undisturbed(server), await Wire.open(server)
        turn = await some_way_in(bystander)
        await (await Wire.open(server, "poison")).start("die")
        for _ in range(2):
            assert server.process.wait(30) == -9
            server.start()
            bystander = await resumed(server, bystander)
            await (await Wire.connect(server, "poison")).send("hello")
        assert server.process.wait(30) == -9
        server.start()
        poison = await Wire.open(server, "poison")
        assert (await poison.expect("turn.done"))["message"]["reason"] == "error"
        assert (await poison.turn("say alive"))["content"] == "alive"
        bystander = await resumed(server, bystander)
        assert (await bystander.done(turn))["content"] == bystander.text(turn) == expected


async def test_held_text_and_half_a_character_survive_a_restart(start_server):
    server = await start_server(delay=0.01)
    wire, text = await Wire.open(server), "a龘" * 60
    turn = await wire.start(f"say {text}", max_tokens=300, options={"stop": "a龘a龘!"})
    for _ in range(5):
        await wire.expect("delta")
        await server.stop()
        server = await start_server(delay=0.01)
        wire = await resumed(server, wire)
    assert (await wire.done(turn))["content"] == wire.text(turn) == text


async def test_clean_stops_are_not_counted_as_crashes(start_server):
    server = await start_server(delay=0.05)
    wire = await Wire.open(server)
    turn = await wire.start("x" * 2000)
    await wire.expect("turn.started")
    for delay in (0.05, 0.05, 0.05, 0):
        await wire.expect("status")
        await server.stop()
        server = await start_server(delay=delay)
        wire = await resumed(server, wire)
    assert (await wire.done(turn))["reason"] == "length"


@pytest.mark.parametrize("change", ["model", "system_prompt"])
async def test_a_reply_begun_under_other_settings_is_cancelled_with_its_text(start_server, change):
    server, successor = await start_server(delay=0.002), Parrot()
    wire = await Wire.open(server)
    turn = await some_way_in(wire)
    await server.stop()
    successor.fingerprint += "2" * (change == "model")
    server = await start_server(successor, system_prompt="new" if change != "model" else None)
    wire = await resumed(server, wire)
    reply = await wire.done(turn)
    assert (reply["reason"], reply["content"], successor.batches) == ("cancelled", wire.text(turn), [])
    assert (await scrape(server))["turns_total cancelled"] == 1


async def check_outage(server, http, break_store, mend_store):
    expected, wire, other = await undisturbed(server), await Wire.open(server), await Wire.open(server, "other")
    turn = await some_way_in(wire)
    break_store()
    assert (await other.refused("say later", turn="t"))["code"] == "store_unavailable"
    assert (await http.patch("/v1/sessions/s", json={"title": "x"})).status_code == 503
    assert (await http.get("/health")).status_code == 200
    assert (await http.get("/ready")).status_code == 503
    await asyncio.sleep(0.5)
    assert (await wire.refused("say no", interrupt=True))["code"] == "store_unavailable"
    mend_store()
    assert (await wire.done(turn))["content"] == wire.text(turn) == expected
    assert (await other.turn("say later", turn="t"))["content"] == "later"


async def test_when_redis_goes_away_replies_pause_and_all_recovers(start_server, redis_server):
    server = await start_server(delay=0.002, redis_url=redis_server.url)
    await check_outage(server, server.http, redis_server.kill, redis_server.start)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit")
async def test_when_the_disk_fills_replies_pause_and_all_recovers(tmp_path):
    def limit_files(size):
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    with parrot_process(tmp_path, {}) as server:
        async with httpx.AsyncClient(base_url=server.http_url, trust_env=False) as http:
            await check_outage(server, http, lambda: limit_files(4096), lambda: limit_files(resource.RLIM_INFINITY))


async def test_a_send_that_was_stored_but_not_confirmed_runs_once(server, monkeypatch):
    wire, store = await Wire.open(server), server.backend.services.store
    append = store.append

    async def answer_lost(batch):
        monkeypatch.undo()
        await append(batch)
        raise StoreUnavailable("timed out")

    monkeypatch.setattr(store, "append", answer_lost)
    assert (await wire.refused("say once", turn="t"))["code"] == "store_unavailable"
    assert (await wire.done("t"))["content"] == wire.text("t") == "once"
    assert (await wire.refused("say once", turn="t"))["code"] == "duplicate_turn"


async def test_a_log_that_lost_its_tail_gives_a_snapshot_and_the_reply_still_ends(start_server, redis_server, tmp_path):
    server = await start_server(delay=0.002, redis_url=redis_server.url)
    expected, wire = await undisturbed(server), await Wire.open(server)
    turn = await some_way_in(wire)
    shutil.copytree(redis_server.folder, tmp_path / "earlier")
    while len(wire.text(turn)) < 200:
        await wire.receive()
    redis_server.kill()
    redis_server.folder = tmp_path / "earlier"
    redis_server.start()
    assert (await wire.closed()).code == 1012
    again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
    assert not again.ready["resumed"]
    assert (await again.done(turn))["content"] == again.ready["messages"][-1]["content"] + again.text(turn) == expected


async def test_a_parser_that_raises_as_a_reply_ends_fails_that_turn_alone(start_server, monkeypatch):
    def finish(self, **_):
        monkeypatch.undo()
        raise RuntimeError("scripted failure")

    server = await start_server(delay=0.001)
    bystander = await Wire.open(server, "other")
    turn = await some_way_in(bystander)
    monkeypatch.setattr(Detokenizer, "finish", finish)
    reply = await (await Wire.open(server)).turn("say hi")
    assert (reply["reason"], reply["content"], "RuntimeError" in reply["error"]) == ("error", "hi", True)
    assert (await bystander.done(turn))["reason"] == "length"
