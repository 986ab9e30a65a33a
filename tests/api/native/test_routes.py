import asyncio

import pytest

from tests.support.servers import until
from tests.support.wire import Wire


async def test_sessions_are_listed_newest_first_in_pages(server):
    await Wire.open(server, "never-used")
    for name in "abca":
        await (await Wire.open(server, name)).turn(f"  About\n{name} " + "x" * 100)
    first = (await server.http.get("/v1/sessions?limit=2")).json()
    second = (await server.http.get("/v1/sessions", params={"after": first["next"]})).json()
    assert [session["id"] for session in first["sessions"] + second["sessions"]] == ["a", "c", "b"]
    assert (first["sessions"][0]["title"], second["next"]) == ("About a " + "x" * 52, None)


async def test_a_session_is_renamed_and_exported_even_in_mid_reply(server):
    wire = await Wire.open(server)
    turn = await wire.start("talk", max_tokens=3000)
    await wire.expect("delta")
    assert (await server.http.patch("/v1/sessions/s", json={"title": "<b>🦩"})).json()["title"] == "<b>🦩"
    running = (await server.http.get("/v1/sessions/s")).json()["messages"][1]
    assert (running["reason"], running["content"].startswith(wire.text(turn))) == (None, True)
    await wire.send("cancel", turn=turn)
    reply = await wire.done(turn)
    exported = (await server.http.get("/v1/sessions/s")).json()
    assert (exported["title"], exported["head"], exported["messages"][1]) == ("<b>🦩", reply["id"], reply)
    imported = await (await Wire.open(server, "copy")).turn(messages=exported["messages"], reply=False)
    assert imported["content"] == reply["content"]


@pytest.mark.parametrize(
    ("method", "path", "body", "field"),
    [
        ("GET", "?limit=0", None, "limit"),
        ("GET", "?after=nan~s", None, "after"),
        ("GET", "/no.dots", None, "id"),
        ("PATCH", "/s", b'{"titel": "x"}', "titel"),
        ("PATCH", "/s", b'{"title": 5}', "title"),
        ("PATCH", "/s", b"\xff", None),
        ("PATCH", "/s", b" " * 20_000, None),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_bad_request_names_its_fault(start_server, method, path, body, field):
    response = await (await start_server()).http.request(method, f"/v1/sessions{path}", content=body)
    assert (response.status_code, response.json().get("field")) == (400, field)


async def test_deleting_removes_the_messages_the_log_and_the_cache(server, tmp_path):
    wire, secret = await Wire.open(server), "tulip " * 20
    first = await wire.turn(secret)
    await wire.start("talk", max_tokens=3000)
    await wire.expect("delta")
    assert (await server.http.delete("/v1/sessions/s")).status_code == 204
    assert (await wire.closed()).code == 4404
    assert (await server.http.get("/v1/sessions/s")).status_code == 404
    assert not any(b"tulip" in path.read_bytes() for path in tmp_path.glob("data/*"))
    again = await Wire.open(server, cursor=wire.events[-1]["cursor"])
    assert (again.ready["resumed"], again.ready["messages"]) == (False, [])
    assert (await again.refused("late", parent=first["id"]))["code"] == "unknown_parent"
    assert (await again.turn(secret))["usage"]["cached_tokens"] == 0
    await until(lambda: server.cache.allocated == 0)


async def test_with_a_ttl_idle_sessions_expire_and_running_ones_do_not(start_server, each_store):
    server = await start_server(delay=0.005, session_ttl=0.3, **each_store)
    running, idle = await Wire.open(server, "running"), await Wire.open(server, "idle")
    await running.start("talk", max_tokens=4000)
    await idle.turn("say hi")
    assert (await idle.closed()).code == 4404
    await asyncio.sleep(0.2)
    assert [session["id"] for session in (await server.http.get("/v1/sessions")).json()["sessions"]] == ["running"]
