"""The server's CPU time for each streamed token, with 256 replies at once: `python -m tests.measure.streaming`.

The runner stands for a GPU that samples by itself: it computes nothing, and takes a fixed time over each step. The
tokenizer and the template are the default model's, and each reply has a WebSocket of its own.
"""

import asyncio
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from tests.support.parrot import serve_from_arguments
from tests.support.redis_server import RedisServer
from tests.support.scripted import TokenPages
from tests.support.servers import MeasuredServer
from tests.support.wire import Wire
from warmchat.cache.paged import PagedCache
from warmchat.prompt.template.render import Template
from warmchat.runners.interface import Accelerated
from warmchat.sampling.params import Choice
from warmchat.serving.load.assembly import assemble
from warmchat.settings import DEFAULT_MODEL

REPLIES, TOKENS, ROUNDS = 256, 256, 3
STEP_MS = (20, 0)  # about what an H100 takes over 256 replies of an 8B model; and as fast as the server can go


class IdleOutput:
    hidden = ()

    def __init__(self, words, done_at):
        self._words, self._done_at, self._picks = words, done_at, []

    def sample(self, draws):
        self._picks = list(islice(self._words, len(draws)))
        return self

    def collect(self, first=0):
        time.sleep(max(0, self._done_at - time.monotonic()))
        return self._picks[first:]


class IdleRunner(Accelerated):
    name, device, precision, can_overlap = "idle", "none", "bfloat16", True
    token_bytes, state_bytes, step_tokens, shared_step_tokens = 1, 0, 4096, 1024
    switch = warm_up = upload_logits = None

    def __init__(self, vocabulary, step_seconds):
        self.vocabulary, self.parts, self._step_seconds, self._done_at = vocabulary, {}, step_seconds, 0
        self._words = cycle([lambda choice=choice: choice for choice in map(Choice, range(1000, 20_001))])

    def open_cache(self, memory):
        return PagedCache(8192, TokenPages(8192, 32))

    def rope_variant(self, length):
        return 0

    def submit(self, batch, after=None):
        self._done_at = max(self._done_at, time.monotonic()) + self._step_seconds
        return IdleOutput(self._words, self._done_at)

    def close(self):
        pass


def load_idle(settings, progress, share=None):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    runner = IdleRunner(len(tokenizer), int(os.environ["STEP_MS"]) / 1000)
    return replace(assemble(settings, tokenizer, Template(tokenizer, None), runner, 8192, "idle", {}), max_running=256)


async def reply(wire):
    """How many deltas it came in."""
    await wire.start("Tell a long story.", max_tokens=TOKENS, options={"draft_tokens": 0})
    deltas = 0
    while (frame := json.loads(await wire.socket.recv()))["type"] != "turn.done":
        assert frame["type"] != "error", frame
        deltas += frame["type"] == "delta"
    assert frame["message"]["usage"]["completion_tokens"] == TOKENS
    return deltas


async def one_round(server, name):
    process = psutil.Process(server.process.pid)
    wires = [await Wire.open(server, f"{name}-{number}") for number in range(REPLIES)]
    cpu, started = sum(process.cpu_times()[:2]), time.perf_counter()
    deltas = sum(await asyncio.gather(*map(reply, wires)))
    cpu, seconds, tokens = sum(process.cpu_times()[:2]) - cpu, time.perf_counter() - started, REPLIES * TOKENS
    for wire in wires:
        wire.drop()
    return 1e6 * cpu / tokens, tokens / seconds, tokens / deltas


def measure(folder, name, *flags):
    for step_ms in STEP_MS:
        os.environ["STEP_MS"] = str(step_ms)
        with MeasuredServer(folder, "--max-turns", REPLIES, *flags, module="tests.measure.streaming") as server:
            rounds = [asyncio.run(one_round(server, f"{step_ms}-{number}")) for number in range(ROUNDS)]
        cpu, rate, size = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}, steps of {step_ms} ms: {cpu:.0f} µs a token, {rate:,.0f} tokens/s, {size:.1f} tokens a delta")


def main():
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), "SQLite")
        redis = RedisServer(Path(folder), "everysec")
        try:
            measure(Path(folder), "Redis", "--redis-url", redis.url)
        finally:
            redis.kill()


if __name__ == "__main__":
    serve_from_arguments(load_idle) if sys.argv[1:] else main()
