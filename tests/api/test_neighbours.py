"""What one client can make the server do and keep. `tests/measure/neighbour.py` measures the times."""

import asyncio
import gc
import itertools
import json
import threading
import tracemalloc
from types import SimpleNamespace

import pytest
from websockets.asyncio.client import connect

from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.unread import unread_request
from tests.support.vision import noise, saved, url_of
from tests.support.wire import Wire
from warmchat.api import frame_rate, waiting_room
from warmchat.api.common import endpoint
from warmchat.constraints import grammar
from warmchat.constraints.grammar import GrammarCompiler
from warmchat.constraints.words import WordBiases
from warmchat.output.beam_stops import BeamStops
from warmchat.prompt.multimodal import images
from warmchat.protocol import frames, model
from warmchat.serving.reply_validation import ReplyValidator
from warmchat.sessions import quota
from warmchat.workers import Workers

KEYS = {"api_key": ["ann=a", "bob=b"]}
ANN, BOB = ({"Authorization": f"Bearer {key}"} for key in "ab")
DOT = {"type": "image_url", "image_url": {"url": url_of(saved(noise(1, 1)))}}
BROKEN = {"type": "image_url", "image_url": {"url": url_of(b"\x89PNG\r\n\x1a\nno")}}


@pytest.fixture
def calls(monkeypatch):
    """Spies on a function, and returns the list of the threads that it is called on."""

    def spy(owner, name):
        threads, original = [], getattr(owner, name)

        def counted(*arguments, **keywords):
            threads.append(threading.current_thread().name)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, counted)
        return threads

    return spy


@pytest.fixture
async def seeing(start_server):
    parrot = Parrot()
    parrot.takes_images = True
    return await start_server(parrot, context=256)


def chat(server, content="say hi", headers=None, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 4} | fields
    return server.http.post("/v1/chat/completions", json=body, headers=headers, timeout=60)


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}


async def test_a_first_frame_that_is_no_hello_is_not_validated(start_server, calls):
    suggestions, wire = calls(model, "suggestion"), await Wire.connect(await start_server(**KEYS))
    await wire.send("send", turn="t", messages=[{"rol": 1}] * 4300)
    assert ((await wire.closed()).code, suggestions) == (4400, [])


async def test_validation_stops_at_the_first_error_and_runs_on_a_worker(start_server, calls):
    wire = await Wire.open(await start_server())
    suggestions = calls(model, "suggestion")
    assert (await wire.refused(messages=[{"rol": 1}] * 99_000))["field"] == "messages.0.rol"
    assert [name.partition("_")[0] for name in suggestions] == ["worker"]
    error = await wire.refused("hi", options={"word_bias": dict.fromkeys(map(str, range(9000)), "x")})
    assert "at most 1024" in error["message"]


async def test_a_large_request_is_parsed_on_a_worker(start_server, calls):
    server, bodies = await start_server(), calls(frames.SentMessage, "body")
    response = await chat(server, messages=[{"role": "user", "content": "say hi"}] * 2000)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert {name.partition("_")[0] for name in bodies} == {"worker"}


async def test_an_unfinished_first_frame_is_refused_without_being_kept(start_server):
    wire = await Wire.connect(await start_server(hello_timeout="1h", **KEYS))
    wire.socket.transport.write(b"\x81\xff" + (8 << 20).to_bytes(8) + bytes(4) + b" " * 200_000)
    assert "at most 65536 bytes" in (await wire.receive())["message"]
    assert (await wire.closed()).code == 4400


async def test_a_large_send_may_follow_its_hello_at_once(start_server):
    wire = await Wire.connect(await start_server(**KEYS))
    await wire.send("hello", token="a")
    assert (await wire.turn("é" * 500_000, reply=False))["content"] == "é" * 500_000


async def test_the_socket_that_has_been_silent_longest_makes_room(start_server, monkeypatch):
    monkeypatch.setattr(waiting_room, "MAX_UNIDENTIFIED", 2)
    server = await start_server(hello_timeout="1h")
    first, second = await Wire.connect(server), await Wire.connect(server)
    assert (await (await Wire.open(server)).turn("say in"))["content"] == "in"
    assert (await first.closed()).code == 1013
    await second.send("hello")
    await second.expect("ready")


async def large_session(server, token="a", count=24):
    wire = await Wire.open(server, token=token)
    for number in range(count):
        await wire.turn(f"{number} " + "🦩" * 250_000, reply=False)
    await wire.socket.close()


@pytest.mark.parametrize("binary", [False, True])
async def test_a_large_session_comes_whole_in_a_snapshot_and_an_export(start_server, each_store, binary):
    server = await start_server(**KEYS, **each_store)
    await large_session(server, count=3)
    expected = (await server.stored("s", "ann")).messages
    assert len(expected) == 3
    assert (await Wire.open(server, token="a", binary=binary)).ready["messages"] == expected
    assert (await server.http.get("/v1/sessions/s", headers=ANN)).json()["messages"] == expected


async def test_a_rename_reads_no_messages(server, calls):
    await (await Wire.open(server)).turn("say hi")
    loads = calls(server.backend.services.store, "load")
    assert (await server.http.patch("/v1/sessions/s", json={"title": "New"})).json()["title"] == "New"
    assert loads == []


async def test_unread_exports_are_limited_for_their_identity_alone(start_server, calls):
    server = await start_server(**KEYS, max_frame_rate=10_000)
    await large_session(server)
    await large_session(server, "b", 1)
    loads = calls(server.backend.services.store, "load")
    unread = [unread_request(server.port, "/v1/sessions/s", ANN) for _ in range(5)]
    await until(lambda: len(loads) == 2)
    assert len((await server.http.get("/v1/sessions/s", headers=BOB)).json()["messages"]) == 1
    assert len(loads) == 3
    for each in reversed(unread):
        each.close()
    assert len((await server.http.get("/v1/sessions/s", headers=ANN, timeout=60)).json()["messages"]) == 24


async def test_unfinished_large_bodies_are_limited_for_their_identity_and_time_out(start_server, monkeypatch):
    monkeypatch.setattr(quota, "MAX_UPLOADS", 1)
    monkeypatch.setattr(endpoint, "STALLED_SECONDS", 1.0)
    server = await start_server(**KEYS)
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = "POST /v1/tokenize HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\nContent-Length: 999999\r\n\r\n"
    writer.write(head.encode() + b" " * 100_000)
    uploads = server.backend.services.quota.uploads
    await until(lambda: uploads.of("ann").locked())
    assert not uploads.of("bob").locked()
    assert (await chat(server, headers=ANN, user="x" * 100_000)).status_code == 200
    assert (await reader.readline()).startswith(b"HTTP/1.1 408")
    writer.close()


async def test_a_grammar_that_uses_up_its_budget_fails_its_turn(start_server, monkeypatch):
    clock = itertools.count(step=0.3)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    wire = await Wire.open(await start_server())
    reply = await wire.turn("go on", options={"json_schema": {"type": "string"}})
    assert (reply["reason"], "takes too long" in reply["error"]) == ("error", True)


async def test_a_beam_search_looks_for_few_stop_strings_in_each_step(start_server, calls):
    wire, checks = await Wire.open(await start_server()), calls(BeamStops, "__call__")
    options = {"beams": 4, "stop": list("abcdefghijklmnop"), "min_tokens": 6, "stop_token_ids": list(range(190, 254))}
    await wire.turn("go on", max_tokens=6, options=options)
    assert 0 < len(checks) <= 6 * 4


async def test_word_lists_and_grammars_are_built_once_for_all_choices(start_server, calls):
    server, built, compiled = await start_server(), calls(WordBiases, "__init__"), calls(GrammarCompiler, "compile")
    form = schema_format({"enum": ["yes", "no"]})
    response = await chat(server, n=4, word_bias={"yes": 1}, response_format=form, max_tokens=20)
    assert [json.loads(each["message"]["content"]) in ("yes", "no") for each in response.json()["choices"]] == [
        True
    ] * 4
    assert (len(built), len(compiled)) == (1, 1)


def pair_of(name):
    return {"type": "array", "prefixItems": [{"$ref": f"#/$defs/{name}"}] * 2, "minItems": 2}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "^a{100000}$"},
        {"type": "string", "pattern": "^(x|(ab){300}){300}$"},
        {"const": "a" * 200_000},
        {"type": "object", "properties": {"late": {"enum": ["a", "b" * 200_000]}}},
        {"type": "array", "items": {"const": "a" * 8000}, "minItems": 5000},
        {"type": "object", "additionalProperties": {"enum": ["a" * 8000]}, "required": list("abcdefgh")},
        {
            "$defs": {"0": {"const": "a" * 100}} | {str(level + 1): pair_of(level) for level in range(40)},
            "$ref": "#/$defs/40",
        },
    ],
    ids=["repeat", "nested", "const", "enum", "items", "properties", "references"],
)
async def test_a_schema_with_too_much_fixed_text_is_unsupported(start_server, schema):
    error = (await chat(await start_server(), n=16, response_format=schema_format(schema))).json()["error"]
    assert (error["code"], "fixed text" in error["message"]) == ("unsupported_parameter", True)


async def test_long_fixed_text_within_the_limit_is_written(start_server):
    form = schema_format({"type": "string", "pattern": "^(ab){150}c{1,100000}$"})
    choices = (await chat(await start_server(), n=2, response_format=form, max_tokens=302)).json()["choices"]
    assert [choice["message"]["content"] for choice in choices] == ['"' + "ab" * 150 + "c"] * 2


async def test_too_many_images_are_counted_before_any_is_decoded(seeing, calls):
    decoded, wire = calls(images, "decode"), await Wire.open(seeing)
    assert (await wire.refused([DOT] * 2000))["code"] == "context_overflow"
    assert decoded == []


async def test_only_the_images_that_fit_the_prompt_are_decoded(seeing, calls):
    def exchange(number):
        image = {"type": "image_url", "image_url": {"url": url_of(saved(noise(2, 2, number)))}}
        return [{"role": "user", "content": [image]}, {"role": "assistant", "content": "ok"}]

    decoded, history = calls(images, "decode"), [message for number in range(300) for message in exchange(number)]
    wire = await Wire.open(seeing)
    await wire.turn(messages=history, reply=False)
    decoded.clear()
    assert (await wire.turn("say hi"))["content"] == "hi"
    assert 0 < len(decoded) < 60


async def test_a_refusal_keeps_nothing(seeing):
    wire = await Wire.open(seeing)
    await wire.turn("say hi")
    await wire.refused([DOT, BROKEN])
    tracemalloc.start()
    gc.disable()  # as a collection comes only now and then
    try:
        for seed in range(4):
            good = {"type": "image_url", "image_url": {"url": url_of(saved(noise(800, 800, seed)))}}
            assert (await wire.refused([good, BROKEN]))["field"] == "content.1"
        await wire.refused("x" * 4_000_000)
        del good
        await wire.send("ping")
        await wire.expect("heartbeat")
        async with asyncio.timeout(2):  # the worker that raised the refusal holds it until its thread runs again
            await until(lambda: tracemalloc.get_traced_memory()[0] < 1_500_000)
    finally:
        gc.enable()
        tracemalloc.stop()


async def test_a_refused_prepare_is_dropped(start_server):
    server = await start_server(no_read_ahead=False)
    wire = await Wire.open(server)
    await wire.send("prepare", content="x" * 1_000_000)
    assert (await wire.expect("error"))["code"] == "context_overflow"
    (session,) = server.backend.sessions._open.values()
    assert session._read_ahead._typed is None


async def test_prompt_logits_are_made_no_faster_than_the_backlog_allows(start_server):
    server = await start_server(max_backlog=8 * 260 * 4)
    wire = await Wire.open(server)
    await wire.turn("x" * 200, reply=False, options={"prompt_logits": True})
    assert max(count for batch in server.runner.batches for _, count in batch) == 4


async def test_abandoned_work_keeps_its_slot_until_it_ends():
    workers, go_on, started = Workers(), threading.Event(), []

    def work():
        started.append(None)
        go_on.wait()

    try:
        for _ in range(6):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(workers.run("ann", work), 0.05)
        assert await workers.run("bob", lambda: len(started)) == 2
    finally:
        go_on.set()
    assert await workers.run("ann", lambda: len(started)) == 2


async def test_the_final_schema_check_is_charged_to_its_identity(start_server, calls):
    checks = calls(ReplyValidator, "find_error")
    await chat(await start_server(), response_format=schema_format({"const": 1}))
    assert [name.partition("_")[0] for name in checks] == ["worker"]


def test_frames_that_are_delayed_keep_to_the_rate(monkeypatch):
    now = 0.0
    monkeypatch.setattr(frame_rate.time, "monotonic", lambda: now)
    rate = frame_rate.RateLimit(10)
    for _ in range(110):
        now += rate.delay(1)
    assert now == pytest.approx(10)


async def test_the_responses_socket_delays_its_frames(start_server, calls):
    server, delays = await start_server(), calls(frame_rate.RateLimit, "delay")
    async with connect(f"{server.url}/v1/responses", proxy=None) as socket:
        await socket.send(json.dumps({"type": "response.create", "input": "x" * 100_000, "top_p": "no"}))
        assert json.loads(await socket.recv())["error"]["param"] == "top_p"
    assert len(delays) == 1
