"""The first token of a chat whose KV is only on disk: `python -m tests.measure.disk_return [ROUNDS] [MODEL]`.

Each round times a return after a restart, and one after an eviction. The files are in the system's page cache, which
is where the cost of reading them shows most. To time another version, put its `server` folder in PYTHONPATH.
"""

import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from tests.support.servers import MeasuredServer
from warmchat.bench.texts import opening

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SENTENCES = 138  # about 2,000 tokens
FOLLOW_UP = "Go on."  # short, so that loading is most of the time, and 15 rounds fit the context
CONTEXT, KV_MEMORY = 2400, "100MB"  # room for one such chat of the default model
IDLE_SECONDS = 1.5  # for the files to be written


def cpu_seconds(server):
    """By thread where the system counts nanoseconds, as the process's own figure moves in steps of 10 ms."""
    if threads := list(Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")):
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9
    return sum(psutil.Process(server.process.pid).cpu_times()[:2])


async def say(server, messages, text):
    """Extend the chat. Returns the seconds until its reply of one token, the server's CPU seconds, and the usage."""
    messages.append({"role": "user", "content": text})
    async with httpx.AsyncClient(base_url=server.http_url, timeout=600, trust_env=False) as http:
        await http.get("/health")
        cpu, started = cpu_seconds(server), time.perf_counter()
        response = await http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1, "seed": 0})
        seconds, cpu = time.perf_counter() - started, cpu_seconds(server) - cpu
    reply = response.raise_for_status().json()
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    await asyncio.sleep(IDLE_SECONDS)
    return seconds, cpu, reply["usage"]


async def main(rounds=5, model=MODEL):
    rng, samples = random.Random(0), {"restart": [], "eviction": []}
    with tempfile.TemporaryDirectory() as folder:
        flags = "--model", model, "--device", "cpu", "--context", CONTEXT, "--kv-memory", KV_MEMORY
        with MeasuredServer(Path(folder), *flags) as server:
            chat, others = [], [opening(rng, SENTENCES) for _ in range(2)]
            await say(server, chat, opening(rng, SENTENCES))
            for _ in range(int(rounds)):
                server.kill()
                server.start()
                await say(server, [], "Hello.")  # the first request loads code, whatever its KV
                samples["restart"].append(await say(server, chat, FOLLOW_UP))
                for other in others:  # together they evict all of the chat
                    await say(server, [], other)
                samples["eviction"].append(await say(server, chat, FOLLOW_UP))
    print(f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}")
    for after, taken in samples.items():
        times, cpus, usages = zip(*taken, strict=True)
        computed = max(each["prompt_tokens"] - each["prompt_tokens_details"]["cached_tokens"] for each in usages)
        print(
            f"after {after}: median {1000 * statistics.median(times):.0f} ms, from {1000 * min(times):.0f} to "
            f"{1000 * max(times):.0f}; CPU {1000 * statistics.median(cpus):.0f} ms; "
            f"at most {computed} of {usages[-1]['prompt_tokens']} tokens computed"
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
