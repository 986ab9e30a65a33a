"""What it costs to change models in a running server: `python -m tests.measure.switching`."""

import asyncio
import random
import statistics
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.servers import MeasuredServer
from warmchat.bench.texts import opening
from warmchat.client import connect

SMALL, MEDIUM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
ROUNDS, SWITCHES = 5, 21


async def first_token(chat, model, text="Name a colour."):
    started = time.monotonic()
    reply = await chat.send(text, options={"model": model, "max_tokens": 4, "min_tokens": 4})
    await anext(aiter(reply))
    seconds = time.monotonic() - started
    return seconds, (await reply.result())["usage"]


async def fresh_first_token(server, model):
    async with connect(server.url) as chat:
        return (await first_token(chat, model))[0]


async def load_time(server, model):
    async with connect(server.url) as chat:
        assert not any(choice["loaded"] for choice in chat.models if choice["name"] == model)
        started = time.monotonic()
        await chat.load(model)
        return time.monotonic() - started


async def longest_gap_during(server, work):
    async with connect(server.url) as chat:
        reply = await chat.send("Tell a story.", options={"model": SMALL, "min_tokens": 4000, "draft_tokens": 0})
        pieces, times = aiter(reply), []
        await anext(pieces)
        working = asyncio.create_task(work())
        while not working.done():
            times.append(time.monotonic())
            await anext(pieces)
        await reply.cancel()
        await working
    return max(later - earlier for earlier, later in zip(times, [*times[1:], time.monotonic()], strict=True))


def report(name, values):
    print(f"{name}: median {statistics.median(values):.2f} s, from {min(values):.2f} to {max(values):.2f}", flush=True)


async def with_room_for_one(server):
    memory = []
    for switch in range(SWITCHES):
        await fresh_first_token(server, (MEDIUM, GRANITE, SMALL)[switch % 3])
        memory.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
    print(f"MB after each of the first three switches: {memory[:3]}; after the last three: {memory[-3:]}")

    firsts, loads, returns = [], [], []
    async with connect(server.url) as chat:
        _, usage = await first_token(chat, MEDIUM, opening(random.Random(0), 135))
        for _ in range(ROUNDS):
            await fresh_first_token(server, GRANITE)
            firsts.append(await fresh_first_token(server, MEDIUM))
            await fresh_first_token(server, GRANITE)
            loads.append(await load_time(server, MEDIUM))
            await fresh_first_token(server, GRANITE)
            seconds, usage = await first_token(chat, MEDIUM)
            returns.append(seconds)
    report("first token on an unloaded model", firsts)
    report("its load alone", loads)
    report(f"back to it, with {usage['cached_tokens']} of {usage['prompt_tokens']} tokens found", returns)


async def with_room_for_two(server):
    models = [MEDIUM, GRANITE] * ROUNDS
    gaps = [await longest_gap_during(server, lambda model=model: load_time(server, model)) for model in models]
    report("another reply's longest gap during a load", gaps)


def main():
    with tempfile.TemporaryDirectory() as folder:
        flags = "--model", SMALL, "--allow-model", MEDIUM, "--allow-model", GRANITE, "--kv-memory", "512MB"
        with MeasuredServer(Path(folder), *flags, "--model-memory", "1200MB") as server:
            for model in (MEDIUM, GRANITE):  # which packs them
                asyncio.run(fresh_first_token(server, model))
            asyncio.run(with_room_for_one(server))
        with MeasuredServer(Path(folder), *flags, "--model-memory", "2000MB") as server:
            asyncio.run(with_room_for_two(server))


if __name__ == "__main__":
    main()
