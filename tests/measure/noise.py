"""The inputs of `neighbour.py`, all within the server's limits. Each returns a few words on how it was answered."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import suppress

import httpx
from PIL import Image
from websockets.asyncio.client import connect

from tests.measure.random_requests import ROUTES, edge_request
from tests.support.unread import unread_request
from tests.support.vision import noise, saved, url_of
from tests.support.wire import Wire

TOKEN, QUIET_TOKEN = "noisy", "quiet"
OTHER_MODEL = "idle/other"
INPUTS = {}
WITH_TWO_MODELS = {"cancelled_switch"}  # these get a server that allows `OTHER_MODEL`, and has room for one model
LONGEST_WAIT = 10  # seconds


def noisy_input(function):
    INPUTS[function.__name__] = function
    return function


def image(file):
    return {"type": "image_url", "image_url": {"url": url_of(file)}}


def dot(number):
    return image(saved(Image.new("RGB", (1, 1), number)))


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema, "strict": True}}


class Neighbour:
    def __init__(self, server, http, start_measuring, store_megabytes):
        self.server, self.http, self.store_megabytes = server, http, store_megabytes
        self.start_measuring = start_measuring  # an input awaits it after its set-up, which then does not count

    def open(self, session="s", **options):
        return Wire.open(self.server, session, token=TOKEN, **options)

    async def chat(self, patience=120, **fields):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20} | fields
        return await timed_status(self.http.post("/v1/chat/completions", json=body, timeout=patience))

    async def needs_large_session(self):
        if (await self.http.get("/v1/sessions/large/summary")).status_code == 404:
            await large_sends(self)
            await self.start_measuring()

    async def warm_up(self):
        """Whatever is built on first use is not the neighbour's doing."""
        await self.chat(response_format=schema_format({"const": 1}), bad_words=["a"])
        await self.chat(messages=[{"role": "user", "content": [dot(0)]}])


async def answer_to(wire, frame):
    data, started = json.dumps(frame, separators=(",", ":")), time.monotonic()
    await wire.socket.send(data)
    outcome = (await wire.expect("error"))["code"] if wire.ready else (await wire.closed()).code
    return f"{outcome} in {1000 * (time.monotonic() - started):.0f} ms"


@noisy_input
async def nothing(neighbour):
    await asyncio.sleep(3)
    return ""


@noisy_input
async def no_hello(neighbour):
    return await answer_to(await Wire.connect(neighbour.server), {"type": "send", "messages": [{"contents": 1}] * 4300})


@noisy_input
async def unknown_fields(neighbour):
    return await answer_to(
        await neighbour.open(), {"type": "send", "turn": "t", "messages": [{"contents": 1}] * 99_000}
    )


@noisy_input
async def unfinished_frames(neighbour):
    wires = [await Wire.connect(neighbour.server) for _ in range(40)]
    for wire in wires:
        wire.socket.transport.write(b"\x81\xff" + (8 << 20).to_bytes(8) + bytes(4) + b" " * 8_000_000)
    await asyncio.sleep(2)
    for wire in wires:
        wire.drop()
    return dict(Counter([(await wire.closed()).code for wire in wires]))


@noisy_input
async def word_bias(neighbour):
    draw = random.Random(0)
    words = ["".join(chr(draw.randrange(0x20000, 0x2A000)) for _ in range(100)) for _ in range(1024)]
    return await neighbour.chat(word_bias=dict.fromkeys(words, 1), n=8, max_tokens=1)


@noisy_input
async def large_sends(neighbour):
    wire = await neighbour.open("large")
    for number in range(8):
        await asyncio.gather(wire.turn(str(number) * 7_000_000, reply=False), asyncio.sleep(0.6))  # for the frame rate
    wire.drop()
    return "a session of 56 MB"


@noisy_input
async def renames(neighbour):
    await neighbour.needs_large_session()
    started = time.monotonic()
    for number in range(10):
        (await neighbour.http.patch("/v1/sessions/large", json={"title": str(number)})).raise_for_status()
    return f"10 in {time.monotonic() - started:.2f} s"


@noisy_input
async def unread_exports(neighbour):
    await neighbour.needs_large_session()
    headers = {"Authorization": f"Bearer {TOKEN}"}
    clients = [unread_request(neighbour.server.port, "/v1/sessions/large", headers) for _ in range(10)]
    await asyncio.sleep(3)
    for client in reversed(clients):
        client.close()
    return ""


@noisy_input
async def unread_snapshots(neighbour):
    await neighbour.needs_large_session()
    wires = [await Wire.connect(neighbour.server, "large") for _ in range(10)]
    for wire in wires:
        wire.socket.transport.pause_reading()
        await wire.send("hello", token=TOKEN)
    await asyncio.sleep(3)
    for wire in wires:
        wire.drop()
    return ""


@noisy_input
async def large_deletion(neighbour):
    await neighbour.needs_large_session()
    return (await neighbour.http.delete("/v1/sessions/large")).status_code


async def timed_status(request):
    started, response = time.monotonic(), await request
    return f"{response.status_code} in {time.monotonic() - started:.2f} s"


@noisy_input
async def erase_during_search(neighbour):
    """Each of the query's words nearly matches at every place in 25 MB, and is only in the last message."""
    words, wire = [f"aaaaaaaa{letter}" for letter in "bcdefghijklmnopq"], await neighbour.open("searched")
    for content in [*["a" * 250_000] * 100, " ".join(words)]:
        await asyncio.gather(wire.turn(content, reply=False), asyncio.sleep(0.03))  # for the frame rate
    wire.drop()
    wire = await neighbour.open("erased")
    secret = await wire.turn("A secret", reply=False)
    wire.drop()
    await neighbour.start_measuring()
    search = asyncio.create_task(timed_status(neighbour.http.get("/v1/sessions", params={"q": " ".join(words)})))
    await asyncio.sleep(0.1)
    erase = await timed_status(neighbour.http.delete(f"/v1/sessions/erased/messages/{secret['id']}"))
    return f"erase {erase}, search {await search}"


@noisy_input
async def large_fork(neighbour):
    wire, exchange = await neighbour.open("long"), [{"role": role, "content": "Hi"} for role in ("user", "assistant")]
    for _ in range(20):
        await wire.turn(messages=exchange * 1000, reply=False)
    wire.drop()
    await neighbour.start_measuring()
    outcome = await timed_status(neighbour.http.post("/v1/sessions/long/fork", json={"id": "fork"}))
    is_made = (await neighbour.http.get("/v1/sessions/fork/summary")).is_success
    return f"{outcome}; the fork of 40,000 messages {'exists' if is_made else 'does not exist'}"


@noisy_input
async def metadata_patches(neighbour):
    wire = await neighbour.open("annotated")
    message = await wire.turn("x" * 7_000_000, reply=False)
    wire.drop()
    await neighbour.start_measuring()
    before, route, statuses = neighbour.store_megabytes(), f"/v1/sessions/annotated/messages/{message['id']}", Counter()
    for number in range(10):
        statuses[(await neighbour.http.patch(route, json={"metadata": {"number": number}})).status_code] += 1
    return f"{dict(statuses)}; the store went from {before} to {neighbour.store_megabytes()} MB"


@noisy_input
async def cancelled_switch(neighbour):
    """What counts here is how long the quiet identity's next turn waits for its first text."""

    async def new_turn(session):
        wire, started = await Wire.open(neighbour.server, session, token=QUIET_TOKEN), time.monotonic()
        await wire.start("Hello", max_tokens=1)
        try:
            await asyncio.wait_for(wire.expect("delta"), LONGEST_WAIT)
        except TimeoutError:
            return f"over {LONGEST_WAIT} s"
        finally:
            wire.drop()
        return f"{1000 * (time.monotonic() - started):.0f} ms"

    before, wire = await new_turn("before"), await neighbour.open("switch")
    turn = await wire.start("Hello", options={"model": OTHER_MODEL})
    while "replies to end" not in (await wire.expect("status"))["stage"]:
        pass
    during = await new_turn("during")
    await wire.send("cancel", turn=turn)
    await wire.expect("error")
    return f"a new turn waits {before} before the ask, {during} during it, {await new_turn('after')} after its cancel"


@noisy_input
async def fixed_text(neighbour):
    schemas = {"type": "string", "pattern": "^a{100000}$"}, {"const": "a" * 200_000}, {"const": "ab " * 2700}
    return ", ".join([await neighbour.chat(n=16, response_format=schema_format(schema)) for schema in schemas])


async def beams(neighbour, **options):
    wire, started = await neighbour.open("beams"), time.monotonic()
    await wire.turn("Hello", parent="root", max_tokens=40, options={"beams": 16, **options})
    wire.drop()
    return f"{25 * (time.monotonic() - started):.0f} ms a step"


@noisy_input
async def plain_beams(neighbour):
    return await beams(neighbour)


@noisy_input
async def beams_with_stops(neighbour):
    return await beams(neighbour, stop=list("etaoinshrdlucmfw"), min_tokens=40, stop_token_ids=list(range(2000, 2064)))


@noisy_input
async def refused_images(neighbour):
    wire, file, codes = await neighbour.open("images"), saved(noise(1300, 1300), compress_level=0), Counter()
    for number in range(60):
        codes[(await wire.refused([image(file + bytes([number])), image(b"no")]))["code"]] += 1
        await asyncio.sleep(0.2)  # for the frame rate
    return dict(codes)


@noisy_input
async def refused_prepares(neighbour):
    wires = [await neighbour.open(f"typing-{number}") for number in range(5)]
    neighbour.still_open = wires
    return [await answer_to(wire, {"type": "prepare", "content": "x" * 8_000_000}) for wire in wires][-1]


@noisy_input
async def many_images(neighbour):
    frame = {"type": "send", "turn": "t", "content": list(map(dot, range(2000)))}
    exchanges = [({"role": "user", "content": [dot(n)]}, {"role": "assistant", "content": "ok"}) for n in range(300)]
    history = [message for exchange in exchanges for message in exchange]
    wire = await neighbour.open("history")
    await wire.turn(messages=history, reply=False)
    started, turn = time.monotonic(), await wire.start("Hello")
    await wire.expect("turn.started")
    seconds = time.monotonic() - started
    await wire.send("cancel", turn=turn)
    return f"{await answer_to(await neighbour.open(), frame)}; a cold turn starts in {seconds:.2f} s"


@noisy_input
async def unread_logits(neighbour):
    wires = [await neighbour.open(f"logits-{number}") for number in range(4)]
    for wire in wires:
        wire.socket.transport.pause_reading()
        await wire.start("word " * 2000, turn="t", options={"prompt_logits": True})
    await asyncio.sleep(4)
    for number, wire in enumerate(wires):
        wire.drop()
        await neighbour.http.delete(f"/v1/sessions/logits-{number}")
    return "4 turns"


@noisy_input
async def abandoned_schemas(neighbour):
    properties = {f"p{number}": {"type": "string", "maxLength": 10 + number % 50} for number in range(3000)}
    for _ in range(12):
        with suppress(httpx.TimeoutException):
            await neighbour.chat(0.3, response_format=schema_format({"type": "object", "properties": properties}))
    return await neighbour.chat(max_tokens=1)


@noisy_input
async def response_frames(neighbour):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with connect(f"{neighbour.server.url}/v1/responses", additional_headers=headers, proxy=None) as socket:
        for _ in range(800):
            await socket.send("{")
        times = [time.monotonic() for _ in range(800) if await socket.recv()]
    return f"{399 / (times[-1] - times[400]):.0f} frames a second"


@noisy_input
async def random_edges(neighbour):
    draw, outcomes = random.Random(0), Counter()
    for number in range(150):
        route = draw.choice(list(ROUTES))
        body = edge_request(draw, route)
        if route != "socket":
            with suppress(httpx.TimeoutException):
                outcomes[(await neighbour.http.post(route, json=body, timeout=1)).status_code] += 1
            continue
        wire = await neighbour.open(f"edge-{number}")
        await wire.send("send", turn="t", **body)
        while (frame := await wire.receive())["type"] not in ("error", "turn.started"):
            pass
        outcomes[frame.get("code", "started")] += 1
        await neighbour.http.delete(f"/v1/sessions/edge-{number}")
    return dict(outcomes)
