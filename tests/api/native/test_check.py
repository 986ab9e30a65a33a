"""The `check` frame, and the routes that name an identity and sum up a session."""

from tests.support.wire import Wire


async def test_a_check_answers_as_a_send_would_and_stores_nothing(server):
    wire = await Wire.open(server)
    await wire.send("check", turn="c", content="say hi")
    checked = await wire.expect("checked")
    for fields, code in [
        ({"content": "x" * 5000}, "context_overflow"),
        ({"content": "x", "options": {"max_tokens": 1, "min_tokens": 2}}, "invalid"),
        ({"content": "x", "parent": "nobody"}, "unknown_parent"),
    ]:
        await wire.send("check", turn="c", **fields)
        error = await wire.expect("error")
        assert (error["turn"], error["code"]) == ("c", code)
    assert await server.stored("s") is None and not server.runner.prompts
    reply = await wire.turn("say hi")
    assert checked == {
        "type": "checked",
        "turn": "c",
        "prompt_tokens": reply["usage"]["prompt_tokens"],
        "context": 4096,
    }


async def test_a_check_loads_no_model(start_flock):
    server = await start_flock()
    wire = await Wire.open(server)
    await wire.send("check", turn="c", content="x", options={"model": "birds/b"})
    assert await wire.expect("checked") == {"type": "checked", "turn": "c"} and not server.flock.loads["birds/b"]


async def test_a_token_gets_its_own_name_and_its_own_summaries(start_server):
    server = await start_server(api_key=["ann=a", "bob=b"])
    await (await Wire.open(server, token="a")).turn("say hi")
    ann, bob = ({"Authorization": f"Bearer {token}"} for token in "ab")
    assert (await server.http.get("/v1/identity", headers=bob)).json() == {"identity": "bob"}
    assert (await server.http.get("/v1/identity")).status_code == 401
    listed = (await server.http.get("/v1/sessions", headers=ann)).json()["sessions"]
    assert [(await server.http.get("/v1/sessions/s/summary", headers=ann)).json()] == listed
    assert (await server.http.get("/v1/sessions/s/summary", headers=bob)).status_code == 404
