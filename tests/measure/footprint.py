"""Start time, peak memory and the share of memory bandwidth: `python -m tests.measure.footprint`. Linux only."""

import asyncio
import random
import re
import statistics
import tempfile
import time
from pathlib import Path

import httpx

from tests.measure.bandwidth import Reader
from tests.support.servers import ServerProcess
from warmchat.bench import scenarios
from warmchat.bench.samples import Setup
from warmchat.bench.targets import Native
from warmchat.runners.selection import default_threads

STARTS, ROUNDS = 5, 25


def spread(values, digits=1):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def timed_start(server):
    started = time.perf_counter()
    server.start()
    return time.perf_counter() - started


async def measure(server, weight_bytes):
    async with httpx.AsyncClient(trust_env=False) as http:
        target = Native(server.url, None, http)
        await scenarios.long(target, random.Random(0), await scenarios.calibrate(target, Setup(2000, 128)))
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
        print(f"peak memory with one 2,000-token chat: {int(peak) * 1024 / 1e9:.2f} GB")
        reader, rates, ceilings = Reader(default_threads(), weight_bytes), [], []
        for number in range(ROUNDS):
            (sample,) = await scenarios.short(target, random.Random(number), Setup(2000, 64))
            rates.append(sample.value)
            ceilings.append(reader.passes_a_second(64))
    print(f"read bandwidth: {spread([ceiling * weight_bytes / 1e9 for ceiling in ceilings])} GB/s")
    print(f"ceiling for {weight_bytes / 1e6:.0f} MB of weights: {spread(ceilings)} tokens/s; decode: {spread(rates)}")
    print(f"share of the ceiling: {spread([100 * a / b for a, b in zip(rates, ceilings, strict=True)], 0)} %")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with ServerProcess(folder, "--device", "cpu") as server:
            seconds = []
            for _ in range(STARTS):
                server.kill()
                seconds.append(timed_start(server))
            print(f"second start to ready: {spread(seconds)} s")
            asyncio.run(measure(server, next(folder.glob("cache/packed/*/weights.bin")).stat().st_size))


if __name__ == "__main__":
    main()
