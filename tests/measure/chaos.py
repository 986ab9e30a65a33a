"""Real replies through faults: `python -m tests.measure.chaos [sqlite] [redis] [replicas] [tools] [engine]`.

The first two are one server, with dropped sockets, kills and Redis restarts. The others have files of their own.
"""

import asyncio
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.measure import chaos_engine, chaos_replicas, chaos_tools
from tests.measure.talkers import Talkers
from tests.support.models import SMALL_MODEL
from tests.support.proxy import Proxy
from tests.support.redis_server import RedisServer
from tests.support.servers import MeasuredServer

CLIENTS = 4
DROPS, KILLS, REDIS_RESTARTS = 500, 10, 5  # on each store
LONGEST_SECONDS = 900


async def inject(faults, server, redis, proxy, talkers):
    """Returns how many sockets were dropped, and how many replies the kills caught running."""
    rng, dropped, caught = random.Random(1), 0, 0
    for number, fault in enumerate(faults, 1):
        while dropped < DROPS * number / len(faults):
            await asyncio.sleep(rng.uniform(0.02, 0.3))
            dropped += proxy.cut()
        await talkers.all_have_spoken()
        caught += sum(bool(chat.running()) for chat in talkers.chats.values()) * (fault == "kill")
        victim = server if fault == "kill" else redis
        victim.kill()
        await asyncio.sleep(rng.uniform(0, 1))
        await asyncio.to_thread(victim.start)
    return dropped, caught


async def run(folder, redis):
    faults = ["kill"] * KILLS + ["redis"] * (REDIS_RESTARTS if redis else 0)
    random.Random(0).shuffle(faults)
    flags = ["--model", SMALL_MODEL, "--device", "cpu", *(["--redis-url", redis.url] if redis else [])]
    talkers, started = Talkers(CLIENTS), time.monotonic()
    with MeasuredServer(folder, *flags) as server:
        async with asyncio.timeout(LONGEST_SECONDS), Proxy(server.port) as proxy, talkers.talking(proxy.url):
            dropped, caught = await inject(faults, server, redis, proxy, talkers)
        wrong = await talkers.wrong_characters(server)
    tracebacks = server.log.read_text().count("Traceback")
    print(
        f"{'Redis' if redis else 'SQLite'}: {dropped} dropped sockets, {KILLS} kills that caught {caught} replies, "
        f"{faults.count('redis')} Redis restarts; {talkers.summary(wrong)}; {tracebacks} tracebacks; "
        f"{time.monotonic() - started:.0f} s"
    )
    return wrong + tracebacks


def main():
    others = {"replicas": chaos_replicas.run, "tools": chaos_tools.run, "engine": chaos_engine.run}
    parts, failures = {"sqlite": run, "redis": run, **others}, 0
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            redis = None if name in ("sqlite", "engine") else RedisServer(Path(folder), "everysec")
            try:
                failures += asyncio.run(parts[name](Path(folder), redis))
            finally:
                if redis:
                    redis.kill()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
