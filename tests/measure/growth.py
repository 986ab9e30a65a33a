"""Time and memory at ten times the usual size: `python -m tests.measure.growth [--scale N] [--redis] [NAME...]`.

Each job is done at its usual size and at ten times that, so a ratio of 10 is linear growth. The server runs in this
process, over a runner that computes nothing. Time is the least CPU time of a few runs, with that of the client and of a
PDF's reader, but not Redis's. Memory is the peak of Python's and NumPy's allocations in this process.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import random
import resource
import tempfile
import time
import tracemalloc
from contextlib import AsyncExitStack
from pathlib import Path

from transformers import AutoTokenizer

from tests.measure.scale import InstantRunner
from tests.support.pdf import pdf
from tests.support.redis_server import RedisServer
from tests.support.scripted import TokenPages
from tests.support.servers import running_server
from tests.support.shop import SECRET, token
from tests.support.wire import Wire
from warmchat.assistant_file import read_assistants
from warmchat.bench.texts import passage
from warmchat.cache.paged import PagedCache
from warmchat.commands.backup import back_up
from warmchat.commands.restore import restore
from warmchat.prompt.template.render import Template
from warmchat.serve import tune_process
from warmchat.serving.load.assembly import assemble
from warmchat.settings import DEFAULT_MODEL, Settings
from warmchat.store.interface import Append, Event, Meta, SessionKey
from warmchat.store.sqlite.store import SqliteStore

CONTEXT, RUNS, ASSISTANTS = 262_144, 3, 10
MOST_TOOLS = 256  # that a turn may have


class RoomyRunner(InstantRunner):
    def open_cache(self, memory):
        return PagedCache(CONTEXT // 16, TokenPages(CONTEXT // 16, 32))


def load_roomy(settings, progress, share=None):
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    runner = RoomyRunner(vocabulary=len(tokenizer))
    return assemble(settings, tokenizer, Template(tokenizer, None), runner, CONTEXT, "instant", {"do_sample": False})


def write_assistants(path, count):
    table = '[a{0}]\nsystem = "You are helper {0}."\nclient_options = ["max_tokens"]\n'
    path.write_text("".join(map(table.format, range(count))))
    return path


class Jobs:
    """A public method prepares a job of some size, and returns a coroutine that does it. No input comes twice."""

    def __init__(self, server, folder):
        self._server, self._folder, self._numbers, self._rng = server, folder, itertools.count(), random.Random(0)
        self._wires = []

    async def message(self, sentences):
        return self._turn(await self._open(), passage(self._rng, sentences))

    async def reply(self, tokens):
        return self._turn(await self._open(), self._name(), max_tokens=tokens)

    async def history(self, messages):
        """Store it, take a turn, come back to it, and export it."""
        name, history = self._name(), self._history(messages)

        async def job():
            await self._turn(await self._open(name), messages=history)
            await self._turn(await self._open(name), "Go on.")
            await self._request("GET", f"/v1/sessions/{name}")

        return job()

    async def openai_history(self, messages):
        body = {"model": DEFAULT_MODEL, "messages": self._history(messages), "max_tokens": 1}
        return self._request("POST", "/v1/chat/completions", json=body)

    async def tool_list(self, tools):
        functions = [{"name": self._name(), "parameters": self._schema(3)} for _ in range(tools)]
        options = {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": "required"}
        return self._turn(await self._open(), "Call one.", max_tokens=16, options=options)

    async def schema(self, properties):
        options = {"json_schema": self._schema(properties)}
        return self._turn(await self._open(), "Fill it in.", max_tokens=16, options=options)

    async def text_file(self, sentences):
        return self._request("POST", "/v1/documents", content=passage(self._rng, sentences))

    async def pdf_file(self, pages):
        texts = ("\n".join(passage(self._rng, 1) for _ in range(10)) for _ in range(pages))
        return self._request("POST", "/v1/documents", content=pdf(*texts))

    async def backup(self, sessions):
        """Write it, and restore it into an empty store."""
        source, target, file = (self._folder / self._name() for _ in range(3))
        store = await SqliteStore.open(source)
        await store.append([self._stored_session() for _ in range(sessions)])
        await store.close()

        async def job():
            await back_up(Settings(data_dir=source), file)
            assert (await restore(Settings(data_dir=target), file)).copied == sessions

        return job()

    async def sessions(self, count):
        return self._chats([(self._name(), "*")] * count)

    async def identities(self, count):
        return self._chats([(self._name(), "*") for _ in range(count)])

    async def assistants(self, count):
        file = write_assistants(self._folder / self._name(), count)

        async def job():
            await self._chats([("ann", name) for name in read_assistants(file)])

        return job()

    async def close_sockets(self):
        while self._wires:
            self._wires.pop().drop()
        while self._server.backend.services.quota.open_sockets:
            await asyncio.sleep(0.01)

    def _name(self):
        return f"n{next(self._numbers)}"

    def _history(self, count):
        return [{"role": ("assistant", "user")[n % 2], "content": passage(self._rng, 2)} for n in range(1, count)]

    def _schema(self, count):
        kinds = itertools.cycle([{"type": "string"}, {"type": "integer"}, {"enum": ["low", "high"]}])
        properties = {self._name(): {**next(kinds), "description": passage(self._rng, 1)} for _ in range(count)}
        return {"type": "object", "properties": properties, "required": list(properties)[::2]}

    def _stored_session(self):
        bodies = enumerate(self._history(10))
        messages = [{"id": f"m{n}", "parent": f"m{n - 1}" if n else "root", "turn": "t", **each} for n, each in bodies]
        done = Event(1, "w", {"type": "turn.done", "turn": "t", "message": messages[-1]})
        meta = Meta(DEFAULT_MODEL, 1, 1, messages[-1]["id"])
        return Append(SessionKey("ann", self._name()), "w", 0, [done], True, "Old", meta, messages)

    async def _open(self, session=None, identity="ann", assistant="*"):
        self._wires.append(await Wire.open(self._server, session or self._name(), token=token(identity, assistant)))
        return self._wires[-1]

    async def _turn(self, wire, content=None, max_tokens=1, **fields):
        reply = await wire.turn(content, max_tokens=max_tokens, **fields)
        assert reply["reason"] == "length" and "dropped" not in reply, reply

    async def _request(self, method, route, identity="ann", assistant="*", **given):
        headers = {"Authorization": f"Bearer {token(identity, assistant)}"}
        response = await self._server.http.request(method, route, headers=headers, timeout=None, **given)
        assert response.is_success, response.text

    async def _chats(self, callers):
        """Each opens a session and takes a turn. With all sockets still open, each then lists its newest sessions."""
        for identity, assistant in callers:
            await (await self._open(None, identity, assistant)).turn("Hello.", max_tokens=1)
        for identity, assistant in callers:
            await self._request("GET", "/v1/sessions?limit=5", identity, assistant)


USUAL = {
    "message": (100, "sentences"),
    "reply": (200, "tokens"),
    "history": (100, "messages"),
    "openai_history": (100, "messages"),
    "tool_list": (10, "tools"),
    "schema": (20, "properties"),
    "text_file": (1000, "sentences"),
    "pdf_file": (10, "pages"),
    "backup": (30, "sessions"),
    "sessions": (10, "sessions"),
    "identities": (10, "identities"),
    "assistants": (ASSISTANTS, "assistants"),
}


def cpu_seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


async def cost(jobs, name, size, *, traced):
    """Seconds and bytes. Tracing the memory slows the job several times."""
    job = await getattr(jobs, name)(size)
    gc.collect()
    if traced:
        tracemalloc.start()
    started = cpu_seconds()
    await job
    seconds, peak = cpu_seconds() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    await jobs.close_sockets()
    return seconds, peak


async def compare(jobs, name, scale, runs):
    usual, unit = USUAL[name]
    smaller = min(usual * scale, MOST_TOOLS // 10) if name == "tool_list" else usual * scale
    sizes, times, peaks = (smaller, 10 * smaller), [], []
    await cost(jobs, name, usual, traced=False)  # which pays for imports and for what is built once
    gc.freeze()
    for size in sizes:
        times.append(1000 * min([(await cost(jobs, name, size, traced=False))[0] for _ in range(runs)]))
        peaks.append((await cost(jobs, name, size, traced=True))[1] / 1e6)
    print(
        f"{name}, {sizes[0]:,} to {sizes[1]:,} {unit}:".ljust(48),
        f"time {times[1] / times[0]:4.1f}x ({times[0]:.1f} to {times[1]:.1f} ms),".ljust(38),
        f"memory {peaks[1] / peaks[0]:4.1f}x ({peaks[0]:.2f} to {peaks[1]:.2f} MB)",
        flush=True,
    )


async def measure(given, folder):
    async with AsyncExitStack() as cleanup:
        if redis := given.redis and RedisServer(folder, "everysec"):
            cleanup.callback(redis.kill)
        settings = Settings(
            port=0,
            data_dir=folder / "data",
            cache_dir=folder / "cache",
            redis_url=redis.url if redis else None,
            jwt_secret=SECRET,
            assistants=write_assistants(folder / "assistants.toml", 10 * ASSISTANTS * given.scale),
            kv_memory="16MB",
            disk_cache=0,
            no_read_ahead=True,
        )
        server = await cleanup.enter_async_context(running_server(settings, None, load_roomy))
        await server.backend.loading
        jobs = Jobs(server, folder)
        for name in given.names or USUAL:
            await compare(jobs, name, given.scale, given.runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"the jobs, of {', '.join(USUAL)}; by default all")
    parser.add_argument("--scale", type=int, default=1, help="multiplies both sizes, so that fixed costs hide less")
    parser.add_argument("--runs", type=int, default=RUNS)
    parser.add_argument("--redis", action="store_true")
    given = parser.parse_args()
    if unknown := set(given.names) - set(USUAL):
        parser.error(f"there is no job {min(unknown)}")
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of each page that it is given
    tune_process()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(given, Path(folder)))


if __name__ == "__main__":
    main()
