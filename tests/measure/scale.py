"""Idle sockets, and a turn's overhead as the store grows: `python -m tests.measure.scale`.

The server has the default model's tokenizer, template, context and page size, and a runner that computes nothing,
so all that is timed is its own work.
"""

import asyncio
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from transformers import AutoTokenizer

from tests.support.parrot import serve_from_arguments
from tests.support.redis_server import RedisServer
from tests.support.scripted import ScriptedRunner, TokenPages
from tests.support.servers import MeasuredServer
from tests.support.wire import Wire
from warmchat.cache.paged import PagedCache
from warmchat.prompt.template.render import Template
from warmchat.runners.cpu.kernels.target import PAGE
from warmchat.runners.interface import HostOutput
from warmchat.serving.load.assembly import assemble
from warmchat.settings import DEFAULT_MODEL
from warmchat.store.interface import Append, Event, Meta, SessionKey
from warmchat.store.redis.store import RedisStore
from warmchat.store.sqlite.store import SqliteStore

SOCKETS, SESSIONS, TURNS = 2000, 100_000, 60


class InstantRunner(ScriptedRunner):
    step_tokens = 256

    def open_cache(self, memory):
        return PagedCache(2048, TokenPages(2048, PAGE))

    def submit(self, batch):
        rows = np.zeros((sum(segment.logits for segment in batch), self.vocabulary), np.float32)
        rows[:, 1000] = 40
        return HostOutput(rows)


def load_instant(settings, progress, share=None):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    runner = InstantRunner(vocabulary=len(tokenizer))
    return assemble(settings, tokenizer, Template(tokenizer, None), runner, 8192, "instant", {})


def history(count):
    return [{"role": ("user", "assistant")[n % 2], "content": f"Message {n} of a long chat."} for n in range(count)]


async def idle_sockets(server):
    process = psutil.Process(server.process.pid)
    before, wires = process.memory_info().rss, []
    for number in range(SOCKETS):
        wires.append(await Wire.open(server, f"idle{number}"))
    each = (process.memory_info().rss - before) / SOCKETS / 1000
    await asyncio.gather(*(wire.expect("heartbeat") for wire in wires))
    print(f"  {SOCKETS} idle sockets, all alive at their heartbeat: {each:.0f} KB each")
    for wire in wires:
        wire.drop()


async def overhead(server, name, messages):
    wire, times = await Wire.open(server, name), []
    parent = (await wire.turn(messages=history(messages), reply=False))["id"]
    for number in range(TURNS + 1):
        started = time.perf_counter()
        await wire.turn(f"Question {number}", parent=parent, max_tokens=1)
        times.append((time.perf_counter() - started) * 1000)
        await asyncio.sleep(0.01)
    wire.drop()
    return f"{statistics.median(times[1:]):.1f} ms at {messages} messages"


async def fill(store):
    for first in range(0, SESSIONS, 500):
        batch = []
        for number in range(first, first + 500):
            message = {"id": "m", "parent": "root", "turn": "t", "role": "user", "content": "An old question."}
            event = Event(1, "w", {"type": "turn.done", "turn": "t", "message": message})
            meta, key = Meta("instant", number, number, "m"), SessionKey("default", f"old{number}")
            batch.append(Append(key, "w", 0, [event], True, "Old", meta, [message]))
        assert all(await store.append(batch))
    await store.close()


async def run(folder, redis):
    print("Redis" if redis else "SQLite")
    flags = ["--redis-url", redis.url] if redis else []
    with MeasuredServer(folder, *flags, module="tests.measure.scale") as server:
        await idle_sockets(server)
        await asyncio.sleep(2)
        print(f"  send to turn.done: {await overhead(server, 'a', 100)}, {await overhead(server, 'b', 1000)}")
        server.kill()
        await fill(await (RedisStore.open(redis.url) if redis else SqliteStore.open(folder / "data")))
        server.start()
        print(f"  with {SESSIONS} sessions: {await overhead(server, 'c', 100)}, {await overhead(server, 'd', 1000)}")


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4 * SOCKETS), hard))
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        asyncio.run(run(Path(first), None))
        redis = RedisServer(Path(second), "everysec")
        try:
            asyncio.run(run(Path(second), redis))
        finally:
            redis.kill()


if __name__ == "__main__":
    serve_from_arguments(load_instant) if sys.argv[1:] else main()
