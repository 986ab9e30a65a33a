"""The `engine` part of `chaos`: a server over a real llama-server, with dropped sockets and kills of both.

The model is random, in float32 and greedy, so that a reply can be made again although an engine's seeds are not exact.
"""

import asyncio
import random
import time

from tests.measure.talkers import Talkers
from tests.support import llama_cpp
from tests.support.gguf_files import save_tiny_gguf
from tests.support.proxy import Proxy
from tests.support.servers import MeasuredServer

CLIENTS = 4
FAULTS = ["engine"] * 10 + ["server"] * 3
LONGEST_SECONDS = 600
EXACT = "--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"


async def run(folder, _):
    save_tiny_gguf(path := folder / "files/tiny.gguf")
    rng, talkers, started = random.Random(0), Talkers(CLIENTS, temperature=0), time.monotonic()
    dropped = caught = 0
    with (
        llama_cpp.ServerProcess(path, "--ctx-size", 4096, "--parallel", CLIENTS, "--cache-ram", 0, *EXACT) as engine,
        MeasuredServer(folder, "--engine", engine.url, "--model", path) as server,
    ):
        async with asyncio.timeout(LONGEST_SECONDS), Proxy(server.port) as proxy, talkers.talking(proxy.url):
            for fault in rng.sample(FAULTS, len(FAULTS)):
                for _ in range(3):
                    await asyncio.sleep(rng.uniform(0.02, 0.3))
                    dropped += proxy.cut()
                await talkers.all_have_spoken()
                caught += sum(bool(chat.running()) for chat in talkers.chats.values())
                (victim := engine if fault == "engine" else server).kill()
                await asyncio.sleep(rng.uniform(0, 1))
                await asyncio.to_thread(victim.start)
        wrong = await talkers.wrong_characters(server)
    tracebacks = server.log.read_text().count("Traceback")
    print(
        f"Over an engine: {dropped} dropped sockets, {FAULTS.count('engine')} kills of it and {FAULTS.count('server')} "
        f"of the server that caught {caught} replies; {talkers.summary(wrong)}; {tracebacks} tracebacks; "
        f"{time.monotonic() - started:.0f} s"
    )
    return wrong + tracebacks
