import asyncio
import socket

import pytest

from tests.support.wire import Wire


async def test_a_frame_that_is_too_large_closes_with_1009(start_server):
    wire = await Wire.open(await start_server(max_frame="1KB"))
    await wire.start("x" * 1024)
    assert (await wire.closed()).code == 1009


@pytest.mark.parametrize(
    ("settings", "content", "code", "flag"),
    [
        ({"max_nesting": 8}, [[[[[[[[]]]]]]]], "bad_frame", "--max-nesting"),
        ({"max_frame_values": 50}, [0] * 50, "bad_frame", "--max-frame-values"),
        ({"max_session": "1KB"}, "x" * 1000, "invalid", "--max-session"),
    ],
)
async def test_a_limit_on_size_names_its_flag(start_server, settings, content, code, flag):
    wire = await Wire.open(await start_server(**settings))
    error = await wire.refused(content)
    assert (error["code"], flag in error["message"]) == (code, True)
    assert (await wire.turn("say ok"))["content"] == "ok"


async def test_a_silent_socket_is_closed(start_server):
    closed = await (await Wire.connect(await start_server(hello_timeout=0.1))).closed()
    assert (closed.code, "--hello-timeout" in closed.reason) == (4400, True)


async def test_a_burst_of_frames_is_limited_but_a_cancel_gets_through(start_server):
    wire = await Wire.open(await start_server(delay=0.005, max_frame_rate=10))
    turn = await wire.start("talk", max_tokens=4000)
    for _ in range(30):
        await wire.send("ping")
    await wire.send("cancel", turn=turn)
    frames = []
    while (frame := await wire.receive())["type"] != "turn.done":
        frames.append(frame)
    assert frame["message"]["reason"] == "cancelled"
    assert {frame["code"] for frame in frames if frame["type"] == "error"} == {"rate_limited"}


async def test_sockets_are_limited_for_each_identity(start_server):
    server = await start_server(max_sockets=1, api_key=["ann=a", "bob=b"])
    first, second = await Wire.open(server, token="a"), await Wire.connect(server)
    await second.send("hello", token="a")
    assert (await second.receive())["code"] == "rate_limited"
    assert (await second.closed()).code == 4429
    await Wire.open(server, token="b")
    await first.socket.close()
    await Wire.open(server, token="a")


async def test_turns_are_limited_for_each_identity_and_for_the_server(start_server):
    server = await start_server(delay=0.005, max_turns=1, max_queue=2, api_key=["ann=a", "bob=b", "cat=c"])
    ann, more, bob, cat = [await Wire.open(server, f"s{n}", token=token) for n, token in enumerate("aabc")]
    for wire in (ann, bob):
        await wire.start("talk", max_tokens=4000)
        await wire.expect("delta")
    assert (await more.refused("hi"))["code"] == "rate_limited"
    assert (await cat.refused("hi"))["code"] == "overloaded"
    assert (await ann.turn("say mine", interrupt=True))["content"] == "mine"
    assert (await cat.turn("say now"))["content"] == "now"


async def test_a_client_that_stops_reading_is_dropped_slows_nobody_and_can_resume(start_server):
    server = await start_server(max_backlog="64KB")
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", server.port))
    stalled, writer = await Wire.open(server, sock=narrow), await Wire.open(server)
    stalled.socket.transport.pause_reading()
    for number in range(300):
        await writer.turn(f"{number} {'x' * 20_000}", parent="root", reply=False)
    stalled.socket.transport.resume_reading()
    assert (await stalled.closed()).code == 4408
    assert [event["seq"] for event in stalled.events] == list(range(1, len(stalled.events) + 1))
    assert len((await Wire.open(server, cursor=stalled.events[-1]["cursor"])).ready["messages"]) == 300


async def test_one_identitys_flood_cannot_starve_anothers_turn(start_server):
    server = await start_server(delay=0.002, api_key=["flood=f", "guest=g"])
    flood = [await Wire.open(server, f"s{number}", token="f") for number in range(40)]
    for wire in flood:
        await wire.start("x" * 200, max_tokens=3000)
    await asyncio.gather(*(wire.expect("turn.started") for wire in flood))
    assert (await (await Wire.open(server, token="g")).turn("say hello"))["content"] == "hello"
    assert all([(await server.stored(f"s{number}", "flood")).meta.running for number in range(40)])


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("filler", [[[]] * 400_000, [[0] * 1000] * 400, [""] * 500_000], ids=["flat", "nested", "text"])
async def test_a_very_wide_frame_is_refused_and_text_that_only_looks_wide_is_not(start_server, binary, filler):
    wire = await Wire.open(await start_server(), binary=binary)
    assert "--max-frame-values" in (await wire.refused(filler))["message"]
    assert await wire.turn('[{,"\\' * 200_000, reply=False)


async def test_a_reader_that_keeps_up_gets_frames_larger_than_the_backlog(start_server):
    wire = await Wire.open(await start_server(max_backlog="64KB"))
    assert len((await wire.turn("x" * 1_000_000, reply=False))["content"]) == 1_000_000


async def test_turn_keys_count_towards_a_sessions_size(start_server):
    wire = await Wire.open(await start_server(max_session="1KB"))
    for _ in range(13):
        await wire.turn("same", parent="root", reply=False)
    assert "--max-session" in (await wire.refused("same", parent="root", reply=False))["message"]
