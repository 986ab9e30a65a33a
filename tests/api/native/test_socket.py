"""The protocol on the wire."""

import asyncio
import threading

import pytest

from tests.support.parrot import Parrot
from tests.support.starter import server_starter
from tests.support.wire import Wire
from warmchat.api.socket_protocol import SocketProtocol
from warmchat.engine import loop


@pytest.mark.parametrize("binary", [False, True], ids=["json", "msgpack"])
async def test_a_turn_from_hello_to_done(server, binary):
    wire = await Wire.open(server, "demo", binary=binary)
    assert wire.ready.items() >= {"session": "demo", "seq": 0, "resumed": False, "head": "root", "messages": []}.items()
    assert wire.ready["limits"]["context"] == 4096
    reply = await wire.turn("say Blue 龘🦩", turn="t1", max_tokens=50)
    started, *deltas, _ = wire.events
    question, empty = started["messages"]
    assert (question["parent"], empty["parent"], empty["content"], empty["reason"]) == (
        "root",
        question["id"],
        "",
        None,
    )
    assert [event["seq"] for event in wire.events] == list(range(1, len(wire.events) + 1))
    assert all(delta["text"] for delta in deltas)
    assert (reply["id"], reply["content"], wire.text("t1")) == (empty["id"], "Blue 龘🦩", "Blue 龘🦩")
    assert reply["reason"] == "stop"
    assert reply["usage"] == {
        "prompt_tokens": 35,
        "cached_tokens": 0,
        "completion_tokens": 13,
        "proposed_tokens": 0,
        "accepted_tokens": 0,
    }
    assert 0 < reply["timing"]["first_token_ms"] <= reply["timing"]["total_ms"]


async def test_reconnecting_shows_the_history_and_reuses_the_cache(server):
    wire = await Wire.open(server)
    first = await wire.turn("say one")
    await wire.socket.close()
    again = await Wire.open(server)
    assert [message["content"] for message in again.ready["messages"]] == ["say one", "one"]
    assert again.ready["head"] == first["id"]
    second = await again.turn("say two")
    assert second["usage"]["cached_tokens"] == first["usage"]["prompt_tokens"] + 3
    meta = (await server.stored("s")).meta
    assert (meta.usage["completion_tokens"], meta.cache["device"], meta.running) == (8, "cpu", None)


async def test_a_cancel_keeps_the_text_and_the_cache(server):
    wire = await Wire.open(server)
    turn = await wire.start("talk", max_tokens=3000)
    await wire.expect("delta")
    await wire.send("cancel", turn=turn)
    reply = await wire.done(turn)
    assert (reply["reason"], reply["content"]) == ("cancelled", wire.text(turn))
    await wire.send("cancel", turn=turn)
    following = await wire.turn("say fine")
    assert following["content"] == "fine"
    assert following["usage"]["cached_tokens"] == reply["usage"]["prompt_tokens"] + len(reply["content"]) - 1


async def test_held_text_is_released_on_cancel_and_at_the_limit(start_server):
    wire = await Wire.open(await start_server(delay=0.01))
    options = {"stop": "b" * 250 + "!"}
    turn = await wire.start("say " + "b" * 300, max_tokens=250, options=options)
    await asyncio.sleep(0.5)
    await wire.send("cancel", turn=turn)
    cancelled = await wire.done(turn)
    assert cancelled["content"] == wire.text(turn) == "b" * cancelled["usage"]["completion_tokens"]
    limited = await wire.turn("say red blue sky", max_tokens=8, options={"stop": ["blue sky"]})
    assert (limited["content"], limited["reason"]) == ("red blue", "length")


async def test_a_stop_string_ends_text_and_usage(server):
    reply = await (await Wire.open(server)).turn("say ok <END> more", options={"stop": "<END>"})
    assert (reply["content"], reply["reason"], reply["usage"]["completion_tokens"]) == ("ok ", "stop", 8)


async def test_a_character_cut_by_the_limit_leaks_nowhere(server):
    wire = await Wire.open(server)
    assert (await wire.turn("say a🦩", max_tokens=3))["content"] == "a"
    assert (await wire.turn("say b"))["content"] == "b"


async def test_logprobs_cover_every_token(server):
    wire = await Wire.open(server)
    reply = await wire.turn("say é!", options={"logprobs": 2})
    scores = [score for event in wire.events for score in event.get("tokens", ())]
    assert [score["text"] for score in scores] == ["\\xc3", "\\xa9", "!", "<|im_end|>"]
    assert len(scores) == reply["usage"]["completion_tokens"]
    assert all(score["top"][0]["id"] == score["id"] and score["top"][1]["logprob"] == -40 for score in scores)


async def test_a_seed_gives_the_same_reply_alone_and_beside_others_which_vary(server):
    wires = [await Wire.open(server, f"s{number}") for number in range(4)]
    alone = await wires[0].turn("hi", options={"temperature": 50, "seed": 11})
    seeded, *others = await asyncio.gather(
        *(
            wire.turn("hi", options={"temperature": 50, "seed": seed})
            for wire, seed in zip(wires[1:], (11, None, None), strict=True)
        )
    )
    assert seeded["content"] == alone["content"]
    assert len({reply["content"] for reply in (seeded, *others)}) == 3


async def test_the_servers_defaults_apply_unless_a_turn_overrides_them(start_server):
    wire = await Wire.open(await start_server(default_options='{"max_tokens": 2}'))
    assert (await wire.turn("say abcdef", max_tokens=None))["content"] == "ab"
    assert (await wire.turn("say abcdef", max_tokens=3))["content"] == "abc"


async def test_a_failed_forward_pass_ends_the_turn_with_its_text(server):
    wire = await Wire.open(server)
    failed = await wire.turn("raise")
    assert (failed["reason"], len(failed["content"])) == ("error", 3)
    assert "RuntimeError" in failed["error"]
    assert (await wire.turn("say fine"))["content"] == "fine"


async def test_half_an_emoji_is_read_as_a_replacement_character(server):
    assert (await (await Wire.open(server)).turn("say hi \ud83e"))["content"] == "hi \ufffd"


async def test_a_long_prompt_reports_its_progress(server):
    wire = await Wire.open(server)
    await wire.start("x" * 500)
    status = await wire.expect("status")
    assert (status["state"], status["total"]) == ("reading", 519)
    assert 0 < status["done"] < 519


async def test_a_turn_that_waits_for_memory_says_so(start_server):
    server = await start_server(delay=0.002, context=1024, kv_memory="1MB")
    first, second = await Wire.open(server, "first"), await Wire.open(server, "second")
    turn = await first.start("x" * 300, max_tokens=700)
    await first.expect("delta")
    waiting = await second.start("y" * 800)
    assert (await second.expect("status"))["state"] == "queued"
    await first.send("cancel", turn=turn)
    assert (await second.done(waiting))["reason"] == "length"


async def test_ping_and_silence_both_bring_a_heartbeat(start_server, tmp_path):
    wire = await Wire.open(await start_server())
    await wire.send("ping")
    assert await asyncio.wait_for(wire.receive(), 10) == {"type": "heartbeat"}
    quiet = await Wire.open(await start_server(heartbeat=0.05, data_dir=tmp_path / "other"))
    assert [await quiet.receive(), await quiet.receive()] == [{"type": "heartbeat"}] * 2


async def test_while_the_model_loads_sockets_get_progress_and_ready_is_503(start_server):
    parrot, may_finish = Parrot(), threading.Event()

    def load(settings, progress, share=None):
        progress("Downloading", 3, 10)
        may_finish.wait(60)
        return parrot.load(settings, progress)

    server = await start_server(parrot, load)
    wire = await Wire.connect(server)
    await wire.send("hello")
    await wire.start("say early", turn="t")
    assert await wire.receive() == {
        "type": "status",
        "state": "loading",
        "model": server.backend.settings.model,
        "stage": "Downloading",
        "done": 3,
        "total": 10,
    }
    assert [(await server.http.get(path)).status_code for path in ("/health", "/ready")] == [200, 503]
    await wire.send("ping")
    await wire.expect("heartbeat")
    may_finish.set()
    assert (await wire.done("t"))["content"] == "early"
    assert (await server.http.get("/ready")).json()["state"] == "ready"


async def test_health_fails_while_the_engine_is_stuck(start_server, monkeypatch):
    server, entered, released = await start_server(), threading.Event(), threading.Event()
    server.runner.script = lambda tokens: entered.set() or released.wait(60)
    monkeypatch.setattr(loop, "STUCK_SECONDS", 0)
    assert (await server.http.get("/health")).status_code == 200
    await (await Wire.open(server)).start("hi")
    await asyncio.to_thread(entered.wait, 60)
    assert (await server.http.get("/health")).json() == {"state": "stuck"}
    released.set()


@pytest.mark.parametrize("first", ['{"type":"ping"}', "nonsense", '{"type":"hello","cursor":5}', b"\x80"])
async def test_a_socket_without_a_valid_hello_is_closed(start_server, first):
    wire = await Wire.connect(await start_server())
    await wire.socket.send(first)
    assert (await wire.closed()).code == 4400


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"session": "no.dots"}, "session id"),
        ({"session": "x" * 129}, "session id"),
        ({"subprotocols": ["v2"]}, "subprotocols"),
    ],
)
async def test_a_bad_address_or_subprotocol_is_accepted_and_then_closed_with_the_reason(start_server, options, reason):
    closed = await (await Wire.connect(await start_server(), **options)).closed()
    assert closed.code == 4400
    assert reason in closed.reason


def test_a_connection_that_fails_just_before_a_delta_spares_the_turn_on_uvloop(tmp_path, caplog, monkeypatch):
    send_now, failed = SocketProtocol.send_now, []

    def fail_once(protocol, data):
        if '"delta"' in data and protocol.scope["query_string"] == b"failing" and not failed:
            failed.append(protocol.transport.abort())
        return send_now(protocol, data)

    async def chat():
        async with server_starter(tmp_path, caplog) as start:
            server = await start()
            await Wire.open(server, "s?failing")
            wire = await Wire.open(server, "s")
            reply = await wire.turn("say Blue", turn="t")
            assert (reply["reason"], wire.text("t"), len(failed)) == ("stop", "Blue", 1)

    monkeypatch.setattr(SocketProtocol, "send_now", fail_once)
    pytest.importorskip("uvloop").run(chat())
