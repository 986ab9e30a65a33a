"""Start time, peak memory and share of bandwidth, on Linux: `python -m tests.measure.footprint [MODEL]`."""

import asyncio
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx

from tests.measure.bandwidth import Reader
from tests.support.servers import MeasuredServer
from warmchat.bench import scenarios, texts
from warmchat.bench.samples import Setup
from warmchat.bench.targets import Native
from warmchat.client import connect
from warmchat.runners.threads import default_threads
from warmchat.settings import DEFAULT_MODEL

STARTS, ROUNDS = 5, 10
REST_SECONDS = 1.5  # after a reply the server reads ahead, which would lower the ceiling


def spread(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def timed_start(server):
    started = time.perf_counter()
    server.start()
    return time.perf_counter() - started


def peak_gigabytes(server):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024 / 1e9


async def decode_rate(server, prompt):
    """From the server's own timing, as a client does not see when a token without text, such as `<think>`, came."""
    async with connect(server.url) as chat:
        reply = await chat.send(prompt, options={"max_tokens": 64, "temperature": 0, "draft_tokens": 0})
        message = await reply.result()
    milliseconds = message["timing"]["total_ms"] - message["timing"]["first_token_ms"]
    return (message["usage"]["completion_tokens"] - 1) * 1000 / milliseconds


async def measure(server, weight_bytes):
    async with httpx.AsyncClient(trust_env=False) as http:
        target = Native(server.url, None, http)
        await scenarios.long(target, random.Random(0), await scenarios.calibrate(target, Setup(2000, 128)))
        print(f"peak memory with one 2,000-token chat: {peak_gigabytes(server):.2f} GB")
        reader, rates, ceilings = Reader(default_threads(), weight_bytes), [], []
        for number in range(ROUNDS):
            rates.append(await decode_rate(server, texts.opening(random.Random(number), 1)))
            await asyncio.sleep(REST_SECONDS)
            ceilings.append(reader.passes_a_second(64))
    print(f"read bandwidth: {spread([ceiling * weight_bytes / 1e9 for ceiling in ceilings])} GB/s")
    print(f"ceiling for {weight_bytes / 1e6:.0f} MB of weights: {spread(ceilings)} tokens/s; decode: {spread(rates)}")
    print(f"share of the ceiling: {spread([100 * a / b for a, b in zip(rates, ceilings, strict=True)], 0)} %")


def main(model=DEFAULT_MODEL):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        started = time.perf_counter()
        with MeasuredServer(folder, "--device", "cpu", "--model", model, "--draft-model", "none") as server:
            print(f"first start: {time.perf_counter() - started:.0f} s, with a peak of {peak_gigabytes(server):.2f} GB")
            seconds = []
            for _ in range(STARTS):
                server.kill()
                seconds.append(timed_start(server))
            print(f"second start to ready: {spread(seconds)} s")
            asyncio.run(measure(server, max(file.stat().st_size for file in folder.glob("cache/packed/*/weights.bin"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
