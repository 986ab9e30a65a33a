import asyncio
import signal
from contextlib import ExitStack

import httpx
import pytest
from starlette.applications import Starlette

from tests.support.haproxy import HaProxy
from tests.support.needs import missing
from tests.support.servers import ServerProcess, until
from tests.support.wire import Wire

if not HaProxy.program:
    missing("haproxy is not installed")

SESSIONS = [f"s{number}" for number in range(24)]


@pytest.fixture
def in_front(tmp_path):
    with ExitStack() as proxies:
        yield lambda *replicas: proxies.enter_context(HaProxy(tmp_path, [replica.port for replica in replicas]))


@pytest.fixture
async def replicas(start_server, redis_server):
    return [await start_server(redis_url=redis_server.url) for _ in range(3)]


@pytest.fixture
def proxy(in_front, replicas):
    return in_front(*replicas)


@pytest.fixture
async def http(proxy):
    async with httpx.AsyncClient(base_url=proxy.http_url, trust_env=False, verify=False, timeout=60) as client:
        yield client


@pytest.fixture
def arrivals(monkeypatch):
    """The port, path and x-session-id of each request that reaches a replica, apart from the checks."""
    seen, serve = [], Starlette.__call__

    async def watched(app, scope, receive, send):
        if scope["path"] not in ("/ready", "/health", "/drain"):
            seen.append((scope["server"][1], scope["path"], dict(scope["headers"]).get(b"x-session-id", b"").decode()))
        await serve(app, scope, receive, send)

    monkeypatch.setattr(Starlette, "__call__", watched)
    return seen


async def homes(http, arrivals):
    arrivals.clear()
    for session in SESSIONS:
        assert (await http.get(f"/v1/sessions/{session}")).status_code in (200, 404)
    return {key: port for port, _, key in arrivals}


async def test_a_sessions_socket_and_routes_reach_one_replica_under_its_id(arrivals, replicas, proxy, http):
    for session in SESSIONS:
        wire = await Wire.open(proxy, f"{session}?x=1", binary=True, additional_headers={"x-session-id": "other"})
        assert wire.binary
        await wire.socket.close()
    sockets = {key: port for port, _, key in arrivals}
    assert list(sockets) == SESSIONS
    assert set(sockets.values()) == {replica.port for replica in replicas}
    assert await homes(http, arrivals) == sockets


async def test_only_a_lost_replicas_sessions_move_and_no_request_fails(arrivals, replicas, proxy, http):
    before, lost = await homes(http, arrivals), replicas[0]
    await lost.stop()
    unnoticed = await homes(http, arrivals)
    await until(lambda: proxy.states()[lost.port] == "DOWN")
    for after in (unnoticed, await homes(http, arrivals)):
        assert all((after[key] == port) == (port != lost.port) for key, port in before.items())


async def test_a_chain_of_responses_goes_where_its_session_does(arrivals, http):
    first = (await http.post("/v1/responses", json={"input": "say a"})).json()["id"]
    arrivals.clear()
    second = await http.post("/v1/responses", json={"input": "say b", "previous_response_id": first})
    assert (await http.get(f"/v1/responses/{second.json()['id']}")).status_code == 200
    [session] = (await http.get("/v1/sessions")).json()["sessions"]
    await http.get(f"/v1/sessions/{session['id']}")
    routed = [(port, key) for port, path, key in arrivals if path != "/v1/sessions"]
    assert routed == [(routed[0][0], session["id"])] * 3


@pytest.mark.parametrize(("headers", "reached"), [({}, 3), ({"x-session-id": "mine"}, 1)])
async def test_completions_are_spread_unless_they_name_a_session(arrivals, http, headers, reached):
    body = {"messages": [{"role": "user", "content": "say a"}], "user": "longer than a buffer" * 5000}
    for _ in range(6):
        assert (await http.post("/v1/chat/completions", json=body, headers=headers)).status_code == 200
    assert len({port for port, _, _ in arrivals}) == reached


async def test_a_stream_arrives_while_its_reply_is_unfinished(replicas, http):
    for replica in replicas:
        replica.runner.pause_at = 1
    body = {"messages": [{"role": "user", "content": "say Zebra"}], "stream": True}
    try:
        async with http.stream("POST", "/v1/chat/completions", json=body) as response:
            assert await anext(line async for line in response.aiter_lines() if '"Z"' in line)
    finally:
        for replica in replicas:
            replica.runner.pause_at = None


async def test_metrics_stay_inside_and_queries_stay_out_of_the_log(arrivals, proxy, http):
    for path in ("/metrics", "/metrics/", "/%6detrics?a=b", "/-/routes"):
        assert (await http.get(path)).status_code == 404
    assert not arrivals
    await http.get("/v1/sessions/logged?token=hush")
    await until(lambda: "/v1/sessions/logged" in proxy.log.read_text())
    assert "hush" not in proxy.log.read_text()


async def test_sockets_and_the_replicas_own_answers_outlast_a_redis_outage(redis_server, proxy, http):
    wire = await Wire.open(proxy)
    redis_server.kill()
    await until(lambda: set(proxy.states().values()) == {"NOLB"})
    assert (await http.get("/v1/sessions")).json()["code"] == "store_unavailable"
    await asyncio.to_thread(redis_server.start)
    await until(lambda: set(proxy.states().values()) == {"UP"})
    assert (await wire.turn("say back"))["content"] == "back"


async def test_a_replica_that_alone_has_lost_redis_gets_no_new_clients(arrivals, start_server, redis_server, in_front):
    cut_off, well = await start_server(redis_url=redis_server.url), await start_server()
    proxy = in_front(cut_off, well)
    redis_server.kill()
    await until(lambda: proxy.states()[cut_off.port] == "NOLB")
    for session in SESSIONS:
        await (await Wire.open(proxy, session)).socket.close()
    assert {port for port, _, _ in arrivals} == {well.port}


async def test_a_frozen_replicas_sockets_are_closed(tmp_path, in_front):
    with ServerProcess(tmp_path, module="tests.support.parrot") as replica:
        wire = await Wire.open(in_front(replica), ping_interval=None)
        replica.process.send_signal(signal.SIGSTOP)
        assert await wire.closed() is None
