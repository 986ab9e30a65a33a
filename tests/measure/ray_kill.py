"""Real replies through kills of Ray Serve's replicas, behind HAProxy: `python -m tests.measure.ray_kill [KILLS]`.

Each reply, as its client received it piece by piece, is compared with the stored one, and with the same turn made
again in peace. Failover is the longest silence that a client sees in a reply whose replica is killed.
"""

import asyncio
import os
import signal
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from tests.support.haproxy import HaProxy
from tests.support.models import SMALL_MODEL
from tests.support.ray_cluster import both_replicas, is_isolated, naming_its_process, ray_serve, run_isolated
from tests.support.redis_server import RedisServer
from warmchat.app import create_app
from warmchat.cache.types import common_prefix
from warmchat.client import connect

CLIENTS, KILLS = 4, 5
KEY = "a-key"
QUESTION = "Tell a long story about a lighthouse 🦩."


def create_named(settings):
    return naming_its_process(create_app(settings))


def build(arguments):
    from warmchat.ray_serve.replica import bind

    return bind(arguments, create_named)


async def follow(url, http, session, seed, begun, killed):
    """Returns the reply's length, its wrong characters, and when each piece came."""
    options = {"temperature": 0.7, "seed": seed, "min_tokens": 96, "max_tokens": 96}
    async with connect(url, session, token=KEY) as chat:
        reply, text, times = await chat.send(QUESTION, options=options), "", []
        async for piece in reply:
            text += piece
            times.append(time.monotonic())
            begun.set()
        message = await reply.result()
        await killed.wait()
        stored = (await http.get(f"/v1/sessions/{session}")).json()["messages"][-1]
        again = await (await chat.send(parent=message["parent"], options=options)).result()
    others = (stored["content"], again["content"])
    return len(text), max(max(len(text), len(other)) - common_prefix(text, other) for other in others), times


async def kill_once(proxy, http, number):
    """Returns the characters, the wrong ones, and the failover time of each reply that the kill caught."""
    sessions = [f"{number}-{client}" for client in range(CLIENTS)]
    pids = [int((await http.get(f"/v1/sessions/{session}")).headers["x-pid"]) for session in sessions]
    begun, killed = [asyncio.Event() for _ in sessions], asyncio.Event()
    async with asyncio.timeout(300), asyncio.TaskGroup() as group:
        clients = [
            group.create_task(follow(proxy.url, http, session, number * CLIENTS + client, begun[client], killed))
            for client, session in enumerate(sessions)
        ]
        for event in begun:
            await event.wait()
        os.kill(pids[0], signal.SIGKILL)
        moment = time.monotonic()
        killed.set()
    lengths, wrong, times = zip(*(client.result() for client in clients), strict=True)
    caught = [own for own, pid in zip(times, pids, strict=True) if pid == pids[0] and own[-1] > moment]
    await both_replicas(proxy)
    return sum(lengths), sum(wrong), [max(b - a for a, b in pairwise(own) if b > moment) for own in caught]


async def run(proxy, kills):
    await both_replicas(proxy)
    headers = {"Authorization": f"Bearer {KEY}"}
    async with httpx.AsyncClient(base_url=proxy.http_url, headers=headers, trust_env=False, timeout=60) as http:
        return [await kill_once(proxy, http, number) for number in range(kills)]


def measure(folder, kills):
    started, redis = time.monotonic(), RedisServer(folder, "everysec")
    arguments = {"model": SMALL_MODEL, "device": "cpu", "kv_memory": "512MB", "cache_dir": str(folder / "cache")}
    variables = {"WARMCHAT_REDIS_URL": redis.url, "WARMCHAT_API_KEY": KEY}
    with ray_serve("tests.measure.ray_kill:build", arguments, variables) as port, HaProxy(folder, [port]) as proxy:
        lengths, wrong, failovers = zip(*asyncio.run(run(proxy, kills)), strict=True)
    silences = [seconds for each in failovers for seconds in each]
    print(
        f"Ray Serve: {kills} kills that caught {len(silences)} replies; {kills * CLIENTS} replies of {sum(lengths)} "
        f"characters, {sum(wrong)} lost, repeated or changed; failover {statistics.median(silences):.1f} s at the "
        f"median and {max(silences):.1f} s at most; load {os.getloadavg()[0]:.1f}; {time.monotonic() - started:.0f} s"
    )
    return sum(wrong)


def main():
    if not is_isolated():
        # There is no network inside.
        snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
        sys.exit(run_isolated("tests.measure.ray_kill", *sys.argv[1:]).returncode)
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(bool(measure(Path(folder), int(sys.argv[1]) if sys.argv[1:] else KILLS)))


if __name__ == "__main__":
    main()
