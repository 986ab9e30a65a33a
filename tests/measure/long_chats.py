"""Long conversations: `python -m tests.measure.long_chats waits|recall|search|overhead`."""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.redis_server import RedisServer
from tests.support.servers import MeasuredServer
from warmchat.bench.texts import passage, question
from warmchat.client import Sessions, connect
from warmchat.store.interface import Append, Event, Meta, SessionKey
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore

FACTS = [  # as stated, as asked for, and a word that the answer must have
    ("My name is Ingrid Halvorsen.", "What is my surname?", "halvorsen"),
    ("My dog is called Biscuit.", "What is my dog called?", "biscuit"),
    ("My order number is 48213.", "What is my order number?", "48213"),
    ("I live in Ghent.", "Where do I live?", "ghent"),
    ("I am allergic to walnuts.", "What am I allergic to?", "walnut"),
    ("My flight leaves on 17 March.", "When does my flight leave?", "17"),
]
TOPICS = ["tides", "bees", "glass", "chess", "bread", "comets", "violins", "glaciers", "paper", "owls", "tea"]


async def until_idle(server):
    process = psutil.Process(server.process.pid)
    process.cpu_percent()
    await asyncio.sleep(0.3)
    while process.cpu_percent() > 10:
        await asyncio.sleep(0.3)


async def waits(server, turns):
    for overflow in ("trim", "compact"):
        rng, replies = random.Random(0), []
        options = {"overflow": overflow, "max_tokens": 16, "temperature": 0}
        async with connect(server.url) as chat:
            for _ in range(turns):
                reply = await chat.send(f"{passage(rng, 2)} {question(rng)}", options=options)
                replies.append(await reply.result())
                await until_idle(server)
        times = [reply["timing"]["first_token_ms"] for reply in replies]
        windows = [reply.get("window", {}).get("first") for reply in replies]
        trimming = [ms for ms, pair in zip(times[1:], itertools.pairwise(windows), strict=True) if len(set(pair)) > 1]
        computed = max(reply["usage"]["prompt_tokens"] - reply["usage"]["cached_tokens"] for reply in replies)
        print(
            f"{overflow}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f}; slowest of the "
            f"{len(trimming)} turns that trimmed {max(trimming):.0f}; at most {computed} tokens computed",
            flush=True,
        )


async def recall(server):
    """The same chat is then asked under both settings. Under `trim` the summaries are left out."""
    options = {"overflow": "compact", "max_tokens": 60, "temperature": 0, "template_args": {"enable_thinking": False}}
    async with connect(server.url) as chat:
        texts = [" ".join(fact[0] for fact in FACTS[start : start + 2]) for start in range(0, len(FACTS), 2)]
        used = set()
        for text in itertools.chain(texts, (f"Tell me something about {each}." for each in itertools.cycle(TOPICS))):
            reply = await (await chat.send(text, options=options)).result()
            used |= {reply.get("window", {}).get("summary")} - {None}
            if len(used) == 2:
                break
            await until_idle(server)
        print(f"After {len(chat.history())} messages:\n{chat.messages[reply['window']['summary']]['summary']}")
        for overflow in ("compact", "trim"):
            recalled = 0
            for _, asked, word in FACTS:
                answer = await chat.send(asked, parent=reply["id"], options=options | {"overflow": overflow})
                recalled += word in (await answer.result())["content"].lower()
            print(f"{overflow}: {recalled} of {len(FACTS)} facts", flush=True)


async def fill(store, length):
    """100,000 messages of about 400 characters, from 20,000 made-up words, in sessions of `length` messages."""
    sessions = 100_000 // length
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlucmfwyp", k=rng.randint(2, 9))) for _ in range(20_000)]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    for number in range(sessions):
        texts = [" ".join(rng.choices(words, cum_weights=weights, k=60)) for _ in range(length)]
        messages = [{"id": f"m{index}", "content": text} for index, text in enumerate(texts)]
        messages[-1]["content"] += " everywhere" + " seldom" * (number % (sessions // 10) == 0)
        meta, key = Meta("", number, number, size=len(json.dumps(messages))), SessionKey("default", f"s{number}")
        await store.append([Append(key, "w", 0, [Event(1, "w", {})], True, texts[0][:60], meta, messages)])
    await store.close()


async def time_searches(server):
    for word in ("everywhere", "seldom", "nowhere"):
        times = []
        for _ in range(7):
            started = time.monotonic()
            page = await Sessions(server.url).list(q=word)
            times.append(1000 * (time.monotonic() - started))
        print(f"    {word}: {len(page['sessions'])} found, median {statistics.median(times):.0f} ms")


async def search(server):
    print("  alone")
    await time_searches(server)
    async with connect(server.url) as chat:
        reply, arrivals = await chat.send("go on", options={"max_tokens": 4000}), []

        async def listen():
            async for _ in reply:
                arrivals.append(time.monotonic())

        listening = asyncio.create_task(listen())
        print("  beside a reply")
        await time_searches(server)
        await reply.cancel()
        await listening
    print(f"    longest gap: {1000 * max(b - a for a, b in itertools.pairwise(arrivals)):.0f} ms", flush=True)


async def overhead(server):
    """A turn of one token, on a prompt that is warm."""
    async with connect(server.url) as small, connect(server.url) as large:
        times = {100: [], 10_000: []}
        for chat, count in zip((small, large), times, strict=True):
            for start in range(0, count, 100):
                messages = [
                    {"role": ("user", "assistant")[n % 2], "content": f"Message {start + n}."} for n in range(100)
                ]
                await chat.send(messages=messages, reply=False)
        for _ in range(60):
            for chat, own in zip((small, large), times.values(), strict=True):
                started = time.monotonic()
                await (await chat.send("hi", options={"max_tokens": 1})).result()
                own.append(1000 * (time.monotonic() - started))
                await asyncio.sleep(0.2)
    print(*(f"  {count} messages: median {statistics.median(own):.1f} ms" for count, own in times.items()), sep="\n")


def on_each_store(what, folder, cleanup, length):
    redis = RedisServer(folder, "everysec")
    cleanup.callback(redis.kill)
    for flags in ([], ["--redis-url", redis.url]):
        print("Redis" if flags else "SQLite")

        async def prepare(flags=flags):
            await fill(await (RedisStore.open(redis.url) if flags else SqliteStore.open(folder / "data")), length)

        if what == "search":
            asyncio.run(prepare())
        with MeasuredServer(
            folder, *flags, "--context", 4096 if what == "search" else 2048, module="tests.support.parrot"
        ) as server:
            asyncio.run(until_idle(server))
            asyncio.run(search(server) if what == "search" else overhead(server))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["waits", "recall", "search", "overhead"])
    parser.add_argument("--turns", type=int, default=200)
    parser.add_argument("--length", type=int, default=10, help="messages in each session of a search")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        if given.what == "waits":
            flags = "--model", "ibm-granite/granite-4.0-350m", "--context", 2048
            asyncio.run(waits(cleanup.enter_context(MeasuredServer(Path(folder), *flags)), given.turns))
        elif given.what == "recall":
            flags = "--model", "HuggingFaceTB/SmolLM3-3B", "--context", 1024
            asyncio.run(recall(cleanup.enter_context(MeasuredServer(Path(folder), *flags))))
        else:
            on_each_store(given.what, Path(folder), cleanup, given.length)


if __name__ == "__main__":
    main()
