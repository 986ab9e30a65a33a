"""Usage, and deleting an identity."""

import asyncio
from contextlib import suppress

import pytest

from tests.support.servers import until
from tests.support.wire import Wire
from warmchat.api.native import admin_routes
from warmchat.errors import StartupError
from warmchat.store.interface import DayUsage

ANN = "shop/../ann é?&#%2F\n"
ACCESS = {"api_key": ["ops=o", f"{ANN}=a", "bob=b"], "admin": ["ops"]}
MONDAY, TUESDAY = DayUsage("2020-03-02", 10, 4, 3), DayUsage("2020-03-03", 7, 0, 1)


def call(server, token, method, route, body=None, **query):
    headers = {"Authorization": f"Bearer {token}"}
    return server.http.request(method, route, json=body, params=query, headers=headers, timeout=None)


async def test_an_identity_sees_its_own_usage_and_an_admin_sees_everyones(start_server, each_store, monkeypatch):
    server = await start_server(**ACCESS, **each_store)
    for owner, day in (ANN, TUESDAY), (ANN, MONDAY), ("bob", MONDAY):
        await server.backend.services.store.add_usage(owner, day)
    ann = {"identity": ANN, "days": [MONDAY._asdict(), TUESDAY._asdict()]}
    assert (await call(server, "a", "GET", "/v1/usage")).json() == ann
    assert (await call(server, "a", "GET", "/v1/usage", since=TUESDAY.day)).json()["days"] == [TUESDAY._asdict()]
    assert (await call(server, "a", "GET", "/v1/usage", since="March")).json()["field"] == "since"

    monkeypatch.setattr(admin_routes, "PAGE_SIZE", 1)
    first = (await call(server, "o", "GET", "/v1/admin/usage")).json()
    second = (await call(server, "o", "GET", "/v1/admin/usage", after=first["next"])).json()
    assert first["identities"] == [{"identity": "bob", "days": [MONDAY._asdict()]}]
    assert second == {"identities": [ann], "next": None}


async def test_only_an_admin_may_use_the_admin_routes(start_server):
    server = await start_server(**ACCESS)
    await (await Wire.open(server, token="b")).turn("say hi")
    for method, route in ("GET", "/v1/admin/usage"), ("DELETE", "/v1/admin/identity"):
        statuses = [(await call(server, token, method, route, name="bob")).status_code for token in ("b", "wrong")]
        assert statuses == [403, 401]
    for query in {}, {"name": ""}, {"name": ["bob", "ops"]}:
        assert (await call(server, "o", "DELETE", "/v1/admin/identity", **query)).json()["field"] == "name"
    assert await server.stored("s", "bob")


async def test_an_admin_needs_authentication(start_server):
    with pytest.raises(StartupError, match="--admin needs"):
        await start_server(admin=["default"])


async def test_deleting_an_identity_removes_its_text_turns_and_sockets_on_every_replica(
    start_server, each_store, tmp_path, request
):
    folder = request.getfixturevalue("redis_server").folder if each_store else tmp_path / "data"

    def is_on_disk():
        while True:
            with suppress(FileNotFoundError):  # Redis has just replaced a file
                return any(b"Flamingo" in path.read_bytes() for path in folder.rglob("*") if path.is_file())

    server = await start_server(delay=0.01, **ACCESS, **each_store)
    other = await start_server(delay=0.01, **ACCESS, **each_store) if each_store else server
    await server.backend.sessions.delete_identity("nobody")  # which ends only once a replica is listening
    await other.backend.sessions.delete_identity("nobody")
    store = server.backend.services.store
    idle, running, empty = [await Wire.open(other, name, token="a") for name in ("idle", "running", "empty")]
    bob = await Wire.open(other, token="b")
    await bob.turn("say Owl")
    await idle.turn("say Flamingo")
    response = (await call(server, "a", "POST", "/v1/responses", {"input": "say Flamingo"})).json()
    for owner in ANN, "bob":
        await store.add_usage(owner, MONDAY)
    assert is_on_disk()
    other.runner.delay = 0.1
    await running.start("Go on", max_tokens=3000)
    await running.expect("delta")
    endless = {"input": "Go on", "max_output_tokens": 3000}
    unfinished = asyncio.create_task(call(other, "a", "POST", "/v1/responses", endless))
    await until(lambda: len(other.sequences) == 2)

    deleted = await call(server, "o", "DELETE", "/v1/admin/identity", name=ANN)
    assert deleted.json() == {"identity": ANN, "sessions": 3}
    assert [(await wire.closed()).code for wire in (idle, running, empty)] == [4404] * 3
    assert (await unfinished).status_code == 409
    await until(lambda: not other.sequences)
    assert (await call(other, "a", "GET", f"/v1/responses/{response['id']}")).status_code == 404
    assert (await store.session_keys(ANN), await store.usage(ANN)) == ([], [])
    if each_store:  # the answer does not wait for a Redis that is slow to write its files
        await until(lambda: not is_on_disk())
    assert not is_on_disk()

    other.runner.delay = 0
    assert (await bob.turn("say Emu"))["content"] == "Emu" and MONDAY in await store.usage("bob")
    assert (await (await Wire.open(other, "idle", token="a")).turn("say new"))["content"] == "new"
