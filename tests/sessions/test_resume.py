import asyncio

from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.serving.handover import MAX_UNACKNOWLEDGED_TOKENS
from warmchat.sessions import session


async def test_a_cursor_brings_exactly_the_missing_events(server):
    watcher, wire = await Wire.open(server), await Wire.open(server)
    turn = await wire.start("talk", max_tokens=300)
    last = await wire.expect("delta")
    wire.drop()
    await watcher.done(turn)
    again = await Wire.open(server, cursor=last["cursor"])
    assert (again.ready["resumed"], again.ready["seq"], "messages" in again.ready) == (True, last["seq"], False)
    await again.done(turn)
    assert wire.events + again.events == watcher.events


async def test_a_snapshot_holds_the_running_text_and_live_events_follow(server):
    wire = await Wire.open(server)
    turn = await wire.start("talk", max_tokens=1000)
    await wire.expect("delta")
    late = await Wire.open(server, cursor="2.someone-else")
    reply = await late.done(turn)
    assert (late.ready["resumed"], late.events[0]["seq"]) == (False, late.ready["seq"] + 1)
    assert late.ready["messages"][-1]["content"] + late.text(turn) == reply["content"]


async def test_any_socket_of_a_session_can_cancel(server):
    wire, other = await Wire.open(server), await Wire.open(server)
    turn = await wire.start("talk", max_tokens=3000)
    await other.expect("delta")
    await other.send("cancel", turn=turn)
    assert (await wire.done(turn))["reason"] == "cancelled"


async def test_a_cursor_from_a_deleted_session_never_splices_into_its_successor(server):
    old = await Wire.open(server)
    await old.turn("say old")
    await server.http.delete("/v1/sessions/s")
    await (await Wire.open(server)).turn("say new")
    again = await Wire.open(server, cursor=old.events[0]["cursor"])
    assert [message["content"] for message in again.ready["messages"]] == ["say new", "new"]


async def test_the_log_keeps_two_turns_and_when_idle_one_event(server, monkeypatch):
    wire = await Wire.open(server)
    for number in range(4):
        await wire.turn("talk", turn=f"t{number}")
    assert [event.frame["turn"] for event in (await server.stored("s")).events if "messages" in event.frame] == [
        "t2",
        "t3",
    ]
    assert not (await Wire.open(server, cursor=wire.events[0]["cursor"])).ready["resumed"]
    monkeypatch.setattr(session, "IDLE_SECONDS", 0.05)
    lone = await Wire.open(server, "lone")
    await lone.turn("talk")
    await lone.socket.close()
    await until(lambda: ("default", "lone") not in server.backend.sessions._open)
    assert len((await server.stored("lone")).events) == 1
    assert (await Wire.open(server, "lone", cursor=lone.events[-1]["cursor"])).ready["resumed"]


async def test_a_turn_with_no_socket_is_cancelled_after_a_while(start_server):
    server = await start_server(delay=0.005, detach_timeout=0.1)
    wire = await Wire.open(server)
    await wire.start("talk", max_tokens=4000)
    await wire.expect("delta")
    await asyncio.sleep(0.3)
    assert server.cache.allocated, "it goes on for as long as a socket is attached"
    wire.drop()
    await until(lambda: not server.cache.allocated)
    again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
    assert (await again.expect("turn.done"))["message"]["reason"] == "cancelled"


async def test_nothing_is_sent_before_it_is_stored_and_the_engine_waits(server, monkeypatch):
    wire, store, writable = await Wire.open(server), server.backend.services.store, asyncio.Event()
    append = store.append

    async def held_back(batch):
        if batch[0].after:
            await writable.wait()
        return await append(batch)

    monkeypatch.setattr(store, "append", held_back)
    turn = await wire.start("talk", max_tokens=200)
    await until(lambda: len(server.runner.batches) >= MAX_UNACKNOWLEDGED_TOKENS)
    await asyncio.sleep(0.2)
    await wire.send("ping")
    await wire.expect("heartbeat")
    assert (wire.text(turn), len(server.runner.batches)) == ("", MAX_UNACKNOWLEDGED_TOKENS)
    writable.set()
    assert len((await wire.done(turn))["content"]) == 200
