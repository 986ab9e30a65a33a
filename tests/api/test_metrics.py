import threading

from tests.support.parrot import Parrot
from tests.support.scripted import PAGE
from tests.support.servers import REPOSITORY, scrape, until
from tests.support.wire import Wire


async def test_native_turns_and_chat_completions_count_what_their_usage_says(start_server):
    (runner := Parrot()).token_cost = 0.01
    server = await start_server(runner)
    wire = await Wire.open(server, "private-name")
    usages = [(await wire.turn(text, max_tokens=60))["usage"] for text in ("say " + "one two " * 5, "hello")]
    # One token, so there are no draft tokens, which its usage omits.
    request = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    chat = (await server.http.post("/v1/chat/completions", json=request)).json()["usage"]
    usages.append(chat | chat["prompt_tokens_details"])
    kinds = ("prompt", "cached", "completion", "proposed", "accepted")
    prompt, cached, generated, proposed, accepted = (sum(u.get(f"{kind}_tokens", 0) for u in usages) for kind in kinds)
    expected = {
        "reused_tokens_total": cached,
        "computed_tokens_total": prompt - cached,
        "generated_tokens_total": generated,
        "proposed_tokens_total": proposed,
        "accepted_tokens_total": accepted,
        "first_token_seconds_count": 3,
        "inter_token_seconds_count": generated - 3,
        "turns_total stop": 1,
        "turns_total length": 2,
        "cache_hits_total device": sum(-(-usage["cached_tokens"] // PAGE) for usage in usages),
        "sockets": 1,
    }
    found = await scrape(server)
    assert {name: found[name] for name in expected} == expected and all(expected.values())
    assert "private-name" not in str(found)
    lines = (await server.http.get("/metrics")).text.splitlines()
    assert [line for line in lines if "generated_tokens_total" in line and not line.startswith("#")] == [
        f'warmchat_generated_tokens_total{{model="{server.backend.settings.model}"}} {generated}.0'
    ]
    documented = (REPOSITORY / "docs/operations.md").read_text()
    names = {name.split()[0] for name in found if "_seconds_" not in name}
    assert not [name for name in names if f"`warmchat_{name}`" not in documented]


async def test_hits_count_for_the_tier_that_the_pages_came_from(start_server):
    server = await start_server(disk_cache="64MB")
    await (await Wire.open(server)).turn("x" * 200)
    await server.stop()
    server = await start_server(disk_cache="64MB")
    cached = (await (await Wire.open(server)).turn("say a"))["usage"]["cached_tokens"]
    found = await scrape(server)
    assert (found["cache_hits_total disk"], found["cache_hits_total device"]) == (-(-cached // PAGE), 0)
    assert found["cache_capacity_pages disk"] > found["cache_pages disk"] == found["cache_pages device"] > 200 / PAGE
    assert found["turns_total length"] == 0  # the first server's are its own


async def test_the_queue_can_be_seen_in_the_middle_of_a_step(start_server):
    server = await start_server()
    server.runner.pause_at = 3
    wire = await Wire.open(server)
    turn = await wire.start("hello")
    await until(lambda: server.runner.paused)
    during = await scrape(server)
    server.runner.pause_at = None
    await wire.done(turn)
    assert (during["queue running"], during["queue waiting"], (await scrape(server))["queue running"]) == (1, 0, 0)


async def test_errors_count_by_code(start_server):
    server = await start_server()
    await (await Wire.open(server)).refused("hi", parent="nothing")
    await (await Wire.connect(server, origin="https://elsewhere.example")).closed()
    await server.http.get("/v1/sessions/none")
    await server.http.post("/v1/chat/completions", content="[")
    await server.http.post("/v1/responses", json={"input": "raise", "stream": True})
    await server.http.post("/v1/responses", json={"input": "raise"})
    found = await scrape(server)
    assert {name: count for name, count in found.items() if name.startswith(("errors", "socket_closes"))} == {
        "errors_total socket unknown_parent": 1,
        "errors_total socket forbidden": 1,
        "errors_total http not_found": 1,
        "errors_total openai invalid_json": 1,
        "errors_total openai server_error": 2,
        "socket_closes_total 4403": 1,
    }


async def test_a_scrape_needs_no_token_and_no_model_but_no_foreign_page_gets_it(start_server):
    runner, go_on = Parrot(), threading.Event()
    server = await start_server(load=lambda *given: go_on.wait() and runner.load(*given), api_key=["k" * 32])
    try:
        assert (await scrape(server))["model_loaded"] == 0
        assert (await server.http.get("/metrics", headers={"Origin": "https://elsewhere.example"})).status_code == 403
    finally:
        go_on.set()
    await server.backend.loading
    assert (await scrape(server))["model_loaded"] == 1
