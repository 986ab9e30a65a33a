"""Several servers on one Redis."""

import asyncio
import json
import shutil
import signal

import pytest
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from tests.sessions.test_recovery import parrot_process, resumed
from tests.support.parrot import Parrot
from tests.support.proxy import Proxy
from tests.support.sdk import sdk
from tests.support.servers import until
from tests.support.wire import Wire

TEXT = "".join(f"{number}é " for number in range(40))
FOR_EVER = "1h"  # a test that waited for this lease to run out would fail


@pytest.fixture
def replica(start_server, redis_server):
    async def start(runner=None, **changes):
        return await start_server(
            runner, **{"delay": 0.003, "redis_url": redis_server.url, "lease": FOR_EVER} | changes
        )

    return start


async def under_way(wire, text=f"say {TEXT}"):
    turn = await wire.start(text, max_tokens=3000)
    await wire.expect("delta")
    return turn


async def check_whole(wire, turn):
    assert (await wire.done(turn))["content"] == wire.text(turn) == TEXT
    first = wire.events[0]["seq"]
    assert [event["seq"] for event in wire.events] == list(range(first, first + len(wire.events)))


async def test_a_socket_on_another_replica_sees_the_reply_and_either_can_take_the_next_turn(replica):
    here, there = await replica(), await replica()
    early, wire = await Wire.open(there), await Wire.open(here)
    turn = await under_way(wire)
    late = await Wire.open(there, cursor=wire.ready["cursor"])
    assert (await early.refused("say no"))["code"] == "busy"
    for each in (wire, early, late):
        await check_whole(each, turn)
    assert there.runner.batches == []
    for word, sender in (("one", early), ("two", wire), ("three", late)):
        turn = await sender.start(f"say {word}")
        assert [(await each.done(turn))["content"] for each in (wire, early, late)] == [word] * 3
    assert wire.events == early.events == late.events


async def test_a_socket_on_another_replica_can_cancel_and_interrupt(replica):
    here, there = await replica(), await replica()
    wire, other = await Wire.open(here), await Wire.open(there)
    for interrupt in (False, True):
        turn = await under_way(wire, "go on")
        while (await other.expect("delta"))["turn"] != turn:
            pass
        if not interrupt:
            await other.send("cancel", turn=turn)
        following = await other.start("say next", interrupt=interrupt)
        cut = await wire.done(turn)
        assert (cut["reason"], cut["content"]) == ("cancelled", wire.text(turn))
        assert (await wire.done(following))["content"] == "next"
        assert cut["content"] in there.runner.prompts[-1]


async def test_a_socket_on_another_replica_keeps_a_reply_from_timing_out(replica):
    here, there = [await replica(detach_timeout=0.6, delay=0.008) for _ in range(2)]
    wire, other = await Wire.open(here), await Wire.open(there)
    turn = await under_way(wire)
    wire.drop()
    await check_whole(other, turn)


async def test_of_two_sends_at_once_on_two_replicas_one_runs(replica):
    wires = [await Wire.open(await replica()) for _ in range(2)]
    for key, code in (("same", "duplicate_turn"), (None, "busy")):
        turns = await asyncio.gather(*(wire.start("go on", turn=key, max_tokens=60) for wire in wires))
        frames = []
        for wire in wires:
            while (frame := await wire.receive())["type"] != "turn.done":
                frames.append(frame)
        assert [frame["code"] for frame in frames if frame["type"] == "error"] == [code]
        assert frame["turn"] in turns and wires[0].events == wires[1].events


@pytest.mark.parametrize("watched", [True, False])
async def test_a_replica_that_stops_hands_over_at_once(replica, watched):
    here, there = await replica(), await replica()
    wire, other = await Wire.open(here), await Wire.open(there, "s" if watched else "other")
    turn = await under_way(wire)
    await here.stop()
    await until(lambda: there.runner.batches)
    await check_whole(other if watched else await resumed(there, wire), turn)


async def test_a_cancel_survives_a_hand_over(replica):
    here, there = await replica(), await replica()
    wire, other = await Wire.open(here), await Wire.open(there)
    here.runner.pause_at = 30
    turn = await under_way(wire)
    await until(lambda: here.runner.paused)
    await wire.send("cancel", turn=turn)
    await wire.send("ping")
    await wire.expect("heartbeat")
    stopping = asyncio.create_task(here.stop())
    assert (await other.done(turn))["reason"] == "cancelled"
    here.runner.pause_at = None
    await stopping


async def test_a_send_that_another_replica_accepts_meanwhile_is_a_duplicate(replica, monkeypatch):
    here, there = await replica(), await replica()
    wire, other = await Wire.open(here), await Wire.open(there)
    await wire.turn("say hi")
    await other.expect("turn.done")
    inputs = there.generator.inputs
    build, accepted = inputs.job_for, asyncio.Event()

    async def slowly(*arguments, **options):
        await wire.start("go on", turn="t", parent="root", max_tokens=3000)
        await accepted.wait()
        return await build(*arguments, **options)

    monkeypatch.setattr(inputs, "job_for", slowly)
    await other.start("go on", turn="t", parent="root", max_tokens=3000)
    await wire.expect("delta")
    await asyncio.sleep(0.05)
    accepted.set()
    assert (await other.expect("error"))["code"] == "duplicate_turn"


@pytest.mark.parametrize("fault", ["the writer's is cut", "the follower's goes silent"])
async def test_a_turn_is_not_missed_while_a_subscription_is_away(replica, redis_server, monkeypatch, fault):
    monkeypatch.setattr("warmchat.store.redis.relay.QUIET_SECONDS", 0.2)
    here, there = await replica(delay=0), await replica()
    wire, other = await Wire.open(here), await Wire.open(there)
    if fault == "the writer's is cut":
        first = min(int(client["id"]) for client in redis_server.client.client_list("pubsub"))
        monkeypatch.setattr(here.backend.services.store._relay._pubsub.connection, "retry", Retry(NoBackoff(), 0))
        redis_server.client.client_kill_filter(_id=first)
    else:
        there.backend.services.store._relay._pubsub.connection._writer.transport.pause_reading()
    reply = await wire.turn("say hi")
    assert await other.done(reply["turn"]) == reply


async def test_a_dead_replicas_reply_is_resumed_though_no_socket_comes(replica, redis_server, tmp_path):
    there = await replica()
    with parrot_process(tmp_path, {"redis_url": redis_server.url}) as here:
        wire = await Wire.open(here)
        turn = await under_way(wire)
    await until(lambda: there.runner.batches)
    await check_whole(await resumed(there, wire), turn)
    await until(lambda: not redis_server.client.exists("warmchat:running"))


async def test_a_replica_paused_past_its_lease_writes_nothing_more_and_then_follows(replica, redis_server, tmp_path):
    there = await replica()
    with parrot_process(tmp_path, {"redis_url": redis_server.url}) as here:
        wire, other = await Wire.open(here), await Wire.open(there)
        turn = await under_way(wire)
        here.process.send_signal(signal.SIGSTOP)
        await until(lambda: there.runner.batches)
        here.process.send_signal(signal.SIGCONT)
        for each in (wire, other):
            await check_whole(each, turn)
    writers = [event["cursor"].partition(".")[2] for event in wire.events]
    assert len(set(writers)) == 2 and writers == sorted(writers, key=writers.index)
    assert "Traceback" not in here.log.read_text()


async def test_a_lease_outlasts_a_silent_step_and_a_cancel_outlasts_a_cut_off_replica(replica, redis_server):
    async with Proxy(redis_server.port) as proxy:
        cut_off = proxy.url.replace("ws:", "redis:")
        here, there = await replica(lease=1, redis_url=cut_off), await replica()
        wire, other = await Wire.open(here), await Wire.open(there)
        here.runner.pause_at = 30
        turn = await under_way(wire)
        await asyncio.sleep(1.5)
        assert there.runner.batches == [] and here.runner.paused
    await other.send("cancel", turn=turn)
    reply = await other.done(turn)
    here.runner.pause_at = None
    assert (reply["reason"], reply["content"]) == ("cancelled", other.text(turn))
    assert TEXT.startswith(reply["content"]) and len(reply["content"]) <= 30


async def test_a_redis_outage_longer_than_the_lease_costs_no_socket_and_no_character(replica, redis_server):
    wires = [await Wire.open(await replica(lease=0.5)) for _ in range(2)]
    turn = await under_way(wires[0])
    redis_server.kill()
    await asyncio.sleep(0.7)
    redis_server.start()
    for wire in wires:
        await check_whole(wire, turn)


async def test_a_replica_whose_redis_hangs_says_so_before_its_own_commands_time_out(replica, redis_server, monkeypatch):
    monkeypatch.setattr("warmchat.store.redis.link.TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr("warmchat.api.operations.CHECK_SECONDS", 0.05)
    server = await replica()
    redis_server.process.send_signal(signal.SIGSTOP)
    answer = await server.http.get("/ready")
    redis_server.process.send_signal(signal.SIGCONT)
    assert (answer.status_code, answer.json()) == (503, {"state": "store_unavailable"})


async def test_a_follower_never_splices_two_histories(replica, redis_server, tmp_path):
    here, there = await replica(lease=0.5), await replica(lease=0.5)
    wire, other = await Wire.open(here), await Wire.open(there)
    turn = await under_way(wire)
    shutil.copytree(redis_server.folder, tmp_path / "earlier")
    while len(other.text(turn)) < 60:
        await other.receive()
    redis_server.kill()
    redis_server.folder = tmp_path / "earlier"
    redis_server.start()
    assert (await other.closed()).code == 1012 and TEXT.startswith(other.text(turn))
    again = await Wire.open(there, cursor=other.events[-1]["cursor"])
    assert (await again.done(turn))["content"] == again.ready["messages"][-1]["content"] + again.text(turn) == TEXT


async def test_another_model_keeps_the_conversation_and_cancels_the_reply_with_its_text(replica):
    successor = Parrot()
    successor.fingerprint = "another"
    here, there = await replica(), await replica(successor)
    wire, other = await Wire.open(here), await Wire.open(there)
    turn = await under_way(wire)
    await here.stop()
    cut = await other.done(turn)
    assert (cut["reason"], cut["content"]) == ("cancelled", other.text(turn))
    assert (await other.turn("say on"))["usage"]["cached_tokens"] == 0
    assert cut["content"] in successor.prompts[-1]


async def test_a_reply_whose_prompt_now_has_other_token_ids_keeps_its_text(replica, monkeypatch):
    here, there = await replica(), await replica()
    wire, other = await Wire.open(here), await Wire.open(there)
    turn = await under_way(wire)
    tokenizer = there.generator.model.prompts._tokenizer
    monkeypatch.setattr(tokenizer, "encode", lambda *arguments, encode=tokenizer.encode: [9, *encode(*arguments)])
    await here.stop()
    cut = await other.done(turn)
    assert (cut["reason"], cut["content"]) == ("cancelled", other.text(turn)) and cut["content"]


async def test_a_deletion_reaches_a_replica_that_no_longer_has_the_session_open(replica, monkeypatch):
    monkeypatch.setattr("warmchat.sessions.session.IDLE_SECONDS", 0)
    here, there = await replica(), await replica()
    wire = await Wire.open(here)
    await wire.turn("say hi")
    wire.drop()
    await until(lambda: not here.backend.sessions._open)
    assert here.cache.device.contents and (await there.http.delete("/v1/sessions/s")).status_code == 204
    await until(lambda: not here.cache.device.contents)


async def test_responses_chain_and_fork_across_replicas(replica):
    clients = [sdk(await replica()) for _ in range(2)]
    previous = None
    for _ in range(3):
        asked = (client.responses.create(input="say hi", previous_response_id=previous) for client in clients * 2)
        forks = await asyncio.gather(*asked)
        assert [await clients[0].responses.retrieve(fork.id) for fork in forks] == forks
        previous = forks[-1].id


@pytest.mark.parametrize("newer", [{"options": {"not_yet": 1}}, {"not_yet": 1}], ids=["option", "field"])
async def test_a_reply_that_only_a_newer_replica_can_resume_is_left_and_can_be_cancelled(replica, redis_server, newer):
    here = await replica()
    wires = {name: await Wire.open(here, name) for name in ("newer", "usual")}
    turns = {name: await under_way(wire, "go on") for name, wire in wires.items()}
    await here.stop()
    name = "warmchat:{default/newer}:session"
    meta = json.loads(redis_server.client.hget(name, "meta"))
    redis_server.client.hset(name, "meta", json.dumps(meta | {"running": meta["running"] | newer}))
    older = await replica()
    await until(lambda: older.sequences)
    wire = await Wire.open(older, "newer")
    assert len(older.sequences) == 1
    assert (await older.stored("newer")).meta.running.items() >= newer.items()
    await wire.send("cancel", turn=turns["newer"])
    assert (await wire.done(turns["newer"]))["reason"] == "cancelled"
