"""What storing events costs decoding: `python -m tests.measure.store_cost`.

One server on the default model makes the same reply in pairs: once as usual, and once with its commits skipped.
"""

import asyncio
import random
import statistics
import tempfile
from pathlib import Path

from tests.support.redis_server import RedisServer
from tests.support.servers import running_server
from warmchat.client import connect
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings

PAIRS, TOKENS = 30, 96  # a reply spans several of SQLite's syncs
PLAIN = {"port": 0, "device": "cpu", "disk_cache": 0, "no_read_ahead": True, "default_options": {"draft_tokens": 0}}


async def decode_ms(url):
    async with connect(url) as chat:
        reply = await chat.send("Tell a long story.", options={"temperature": 0, "max_tokens": TOKENS})
        timing = (await reply.result())["timing"]
    await asyncio.sleep(0.6)  # so that its last sync does not fall in the next reply
    return timing["total_ms"] - timing["first_token_ms"]


async def skip(batch):
    return [True] * len(batch)


async def measure(name, settings):
    async with running_server(settings, None, load_model) as server:
        await server.backend.loading
        store, costs = server.backend.services.store, []
        commit = store.append
        for pair in range(PAIRS):
            times = {}
            for append in (commit, skip) if pair % 2 else (skip, commit):
                store.append = append
                times[append] = await decode_ms(server.url)
            costs.append(100 * (1 - times[skip] / times[commit]))
    medians = sorted(statistics.median(random.Random(seed).choices(costs, k=PAIRS)) for seed in range(1000))
    print(f"{name}: {statistics.median(costs):.1f}% of decode (95% interval {medians[25]:.1f} to {medians[975]:.1f})")


def main():
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure("SQLite", Settings(**PLAIN, data_dir=folder)))
        redis = RedisServer(Path(folder), "everysec")
        try:
            asyncio.run(measure("Redis", Settings(**PLAIN, redis_url=redis.url)))
        finally:
            redis.kill()


if __name__ == "__main__":
    main()
