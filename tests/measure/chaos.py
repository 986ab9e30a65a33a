"""Real replies through dropped sockets, kills and Redis restarts: `python -m tests.measure.chaos`.

Clients keep chatting while the faults fall. Afterwards each reply, as its client received it piece by piece, is
compared with the stored one, and with the same turn made again on a quiet server.
"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.support.models import SMALL_MODEL
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.servers import ServerProcess
from warmchat.cache.interface import common_prefix
from warmchat.client import connect

CLIENTS = 4
DROPS, KILLS, REDIS_RESTARTS = 500, 10, 5  # on each store
LONGEST_SECONDS = 900
QUESTIONS = ["Tell a long story about a lighthouse 🦩.", "Go on, at length.", "Now retell it as a poem."]


async def keep_talking(url, name, calm, received, speaking):
    """One session, in which each few turns start a new branch."""
    async with connect(url, name) as chat:
        speaking[name] = chat
        while not calm.is_set():
            parent = "root"
            for question in QUESTIONS:
                seed = len(received) * CLIENTS + int(name)
                options = {"temperature": 0.7, "seed": seed, "max_tokens": 96, "stop": "the END"}
                reply = await chat.send(question, parent=parent, options=options)
                text = "".join([piece async for piece in reply])
                message = await reply.result()
                received.append((name, message, options, text))
                parent = message["id"]


async def inject(faults, server, redis, proxy, speaking):
    """Returns how many sockets were dropped, and how many replies the kills caught running."""
    rng, dropped, caught = random.Random(1), 0, 0
    for number, fault in enumerate(faults, 1):
        while dropped < DROPS * number / len(faults):
            await asyncio.sleep(rng.uniform(0.02, 0.3))
            dropped += proxy.cut()
        # Three kills with no new token between them would rightly fail a turn.
        before = {name: chat.messages.get(chat.head) for name, chat in speaking.items()}
        while any(chat.messages.get(chat.head) == before[name] for name, chat in speaking.items()):
            await asyncio.sleep(0.05)
        caught += sum(bool(chat.running()) for chat in speaking.values()) * (fault == "kill")
        victim = server if fault == "kill" else redis
        victim.kill()
        await asyncio.sleep(rng.uniform(0, 1))
        await asyncio.to_thread(victim.start)
    return dropped, caught


async def wrong_characters(server, received):
    wrong = 0
    async with httpx.AsyncClient(base_url=server.http_url, trust_env=False) as http:
        for name in map(str, range(CLIENTS)):
            stored = {message["id"]: message for message in (await http.get(f"/v1/sessions/{name}")).json()["messages"]}
            own = [turn for turn in received if turn[0] == name]
            assert sum("reason" in message for message in stored.values()) == len(own), "a turn ran twice or not at all"
            async with connect(server.url, name) as chat:
                for _, message, options, text in own:
                    again = await (await chat.send(parent=message["parent"], options=options)).result()
                    others = (stored[message["id"]]["content"], again["content"])
                    wrong += max(max(len(text), len(other)) - common_prefix(text, other) for other in others)
    return wrong


async def run(folder, redis):
    faults = ["kill"] * KILLS + ["redis"] * (REDIS_RESTARTS if redis else 0)
    random.Random(0).shuffle(faults)
    flags = ["--model", SMALL_MODEL, "--device", "cpu", *(["--redis-url", redis.url] if redis else [])]
    calm, received, speaking, started = asyncio.Event(), [], {}, time.monotonic()
    with ServerProcess(folder, *flags) as server:
        async with asyncio.timeout(LONGEST_SECONDS), Proxy(server.port) as proxy, asyncio.TaskGroup() as talkers:
            for name in range(CLIENTS):
                talkers.create_task(keep_talking(proxy.url, str(name), calm, received, speaking))
            while len(speaking) < CLIENTS:
                await asyncio.sleep(0.05)
            dropped, caught = await inject(faults, server, redis, proxy, speaking)
            calm.set()
        wrong = await wrong_characters(server, received)
    tracebacks = server.log.read_text().count("Traceback")
    print(
        f"{'Redis' if redis else 'SQLite'}: {dropped} dropped sockets, {KILLS} kills that caught {caught} replies, "
        f"{faults.count('redis')} Redis restarts; {len(received)} replies of {sum(len(turn[3]) for turn in received)} "
        f"characters, {wrong} lost, repeated or changed; {tracebacks} tracebacks; {time.monotonic() - started:.0f} s"
    )
    return wrong + tracebacks


def main():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        failures = asyncio.run(run(Path(first), None))
        redis = RedisServer(Path(second))
        try:
            failures += asyncio.run(run(Path(second), redis))
        finally:
            redis.kill()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
