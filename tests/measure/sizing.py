"""What a conversation costs Redis and the KV cache: `python -m tests.measure.sizing`.

One server on the default model chats with one client, and then with sixteen at once.
"""

import asyncio
import random
import tempfile
import time
from pathlib import Path

from tests.support.redis_server import RedisServer
from tests.support.servers import running_server, until
from warmchat.bench import texts
from warmchat.client import connect
from warmchat.serving.load.loading import load_model
from warmchat.sessions import session
from warmchat.settings import Settings

TURNS, TOKENS = 2, 128
WRITES = ("hset", "xadd", "xtrim", "rpush", "zadd", "zrem")


def counters(redis):
    calls = {name.removeprefix("cmdstat_"): each["calls"] for name, each in redis.info("commandstats").items()}
    info = redis.info()
    return {
        "events": calls.get("xadd", 0),
        "write commands": sum(calls.get(name, 0) for name in WRITES),
        "bytes of append-only file": info["aof_current_size"],
        "µs of Redis's CPU": 1e6 * (info["used_cpu_sys"] + info["used_cpu_user"]),
    }


async def talk(url, rng):
    async with connect(url) as chat:
        for _ in range(TURNS):
            reply = await chat.send(texts.follow_up(rng), options={"max_tokens": TOKENS, "min_tokens": TOKENS})
            usage = (await reply.result())["usage"]
    return usage["prompt_tokens"] + usage["completion_tokens"]


async def measure(folder, redis):
    session.IDLE_SECONDS = 1
    settings = Settings(port=0, device="cpu", disk_cache=0, redis_url=redis.url, data_dir=folder)
    async with running_server(settings, None, load_model) as server:
        await server.backend.loading
        print(f"KV bytes for each token: {server.generator.model.runner.token_bytes:,}")
        lengths = []
        for clients in (1, 16):
            before, started = counters(redis.client), time.monotonic()
            lengths += await asyncio.gather(*(talk(server.url, random.Random(seed)) for seed in range(clients)))
            made, after = clients * TURNS * TOKENS, counters(redis.client)
            print(f"{clients} at once, {made / (time.monotonic() - started):.0f} tokens/s in all. For each token:")
            print("  " + ", ".join(f"{(after[name] - before[name]) / made:.2f} {name}" for name in after))
        await until(lambda: not server.backend.sessions._open)
    held = sum(redis.client.memory_usage(key, samples=0) for key in redis.client.scan_iter())
    print(f"Redis memory at rest: {held / len(lengths):,.0f} bytes a session of {sum(lengths) // len(lengths)} tokens")


def main():
    with tempfile.TemporaryDirectory() as folder:
        redis = RedisServer(Path(folder), "everysec")
        try:
            asyncio.run(measure(folder, redis))
        finally:
            redis.kill()


if __name__ == "__main__":
    main()
