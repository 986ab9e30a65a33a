"""What a noisy neighbour costs another identity: `python -m tests.measure.neighbour [sqlite|redis] [INPUT ...]`.

One identity streams a reply, from a process of its own, while another sends each of `noise.INPUTS`. The server has
its default limits, the default model's tokenizer, and a runner that takes `STEP_SECONDS` and computes nothing.
"""

import asyncio
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import psutil

from tests.measure.noise import INPUTS, QUIET_TOKEN, TOKEN, WITH_TWO_MODELS, Neighbour
from tests.support.parrot import BlankVision
from tests.support.redis_server import RedisServer
from tests.support.scripted import TokenPages
from tests.support.servers import MeasuredServer
from tests.support.wire import Wire
from warmchat.app import build_app
from warmchat.cache.paged import PagedCache
from warmchat.heap import freeze_libraries
from warmchat.prompt.multimodal.images import ImageEncoder
from warmchat.prompt.multimodal.inputs import MultimodalInputs
from warmchat.prompt.template.render import Template
from warmchat.runners.interface import HostOutput
from warmchat.serve import serve
from warmchat.settings import DEFAULT_MODEL, Settings

STEP_SECONDS = 0.04
SETTLE_SECONDS = 75  # until idle sessions have left memory
MODEL_BYTES = 1 << 30
TWO_MODELS = ["--allow-model", "idle/*", "--model-memory", MODEL_BYTES]
IMAGE_TOKEN = "<filename>"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<filename>' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class SleepingRunner:
    name, device, precision = "sleeping", "none", "float32"
    token_bytes, state_bytes, step_tokens, shared_step_tokens = 1, 0, 256, 64

    def __init__(self, vocabulary):
        self.vocabulary, self._row = vocabulary, np.random.default_rng(0).normal(0, 1, vocabulary).astype(np.float32)
        self._row[:1000] = -20  # where the control tokens and single bytes are

    def open_cache(self, memory):
        return PagedCache(8192, TokenPages(8192, 32))

    def rope_variant(self, length):
        return 0

    def submit(self, batch):
        time.sleep(STEP_SECONDS)
        return HostOutput(np.tile(self._row, (sum(segment.logits for segment in batch), 1)))

    def close(self):
        pass


def load(settings, progress, share=None):
    from transformers import AutoTokenizer

    from warmchat.serving.load.assembly import assemble

    if share:
        if share.is_first:
            freeze_libraries()
        share.reserve(MODEL_BYTES)
    tokenizer, vision = AutoTokenizer.from_pretrained(DEFAULT_MODEL), BlankVision()
    tokenizer.chat_template = TEMPLATE
    vision.token, vision.tokens_per_tile = tokenizer.convert_tokens_to_ids(IMAGE_TOKEN), 64
    images = MultimodalInputs(ImageEncoder(vision, IMAGE_TOKEN, settings.max_image_pixels))
    runner = SleepingRunner(len(tokenizer))
    return assemble(settings, tokenizer, Template(tokenizer, None), runner, 8192, "idle", {}, None, images)


def serve_and_time_callbacks(flags):
    """The event loop's thread prints the CPU time of each of its slow callbacks."""
    sys.modules["uvloop"] = None  # its callbacks cannot be timed, so the server gets asyncio's own loop
    run = asyncio.Handle._run

    def timed(handle):
        started = time.thread_time()
        run(handle)
        if (seconds := time.thread_time() - started) > 0.005:
            os.write(1, f"callback {seconds}\n".encode())

    asyncio.Handle._run = timed
    given = dict(zip((flag[2:].replace("-", "_") for flag in flags[::2]), flags[1::2], strict=True))
    given["allow_model"] = given.get("allow_model", "").split()
    settings = Settings(**given, disk_cache=0, api_key=[f"quiet={QUIET_TOKEN}", f"noisy={TOKEN}"])
    serve(build_app(settings, load), settings)


def listen(url, longest_gap):
    async def stream():
        for session in itertools.count():
            wire = await Wire.open(SimpleNamespace(url=url), f"quiet-{session}", token=QUIET_TOKEN)
            await wire.start("Go on.", max_tokens=8000, options={"temperature": 0, "draft_tokens": 0})
            await wire.expect("delta")
            last = time.monotonic()
            while '"turn.done"' not in await wire.socket.recv():
                longest_gap.value = max(longest_gap.value, time.monotonic() - last)
                last = time.monotonic()

    asyncio.run(stream())


def store_megabytes(folder, redis):
    if redis:
        return redis.client.info("memory")["used_memory"] >> 20
    return sum(file.stat().st_size for file in (folder / "data").iterdir()) >> 20


async def measure(server, names, longest_gap, store_size):
    process = psutil.Process(server.process.pid)
    peak = before = logged = 0

    def megabytes():
        return process.memory_info().rss >> 20

    async def watch_memory():
        nonlocal peak
        while True:
            peak = max(peak, megabytes())
            await asyncio.sleep(0.02)

    async def start_measuring():
        nonlocal peak, before, logged
        await asyncio.sleep(1)
        longest_gap.value, before, logged = 0, (peak := megabytes()), server.log.stat().st_size

    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with httpx.AsyncClient(base_url=server.http_url, headers=headers, trust_env=False, timeout=120) as http:
        neighbour, watcher = Neighbour(server, http, start_measuring, store_size), asyncio.create_task(watch_memory())
        await neighbour.warm_up()
        await asyncio.sleep(3)
        at_rest = megabytes()
        for name in names:
            await start_measuring()
            outcome = await INPUTS[name](neighbour)
            await asyncio.sleep(0.3)
            lines = server.log.read_bytes()[logged:].decode(errors="replace").splitlines()
            assert not any("Traceback" in line for line in lines), "\n".join(lines)[-5000:]
            callback = max((float(line.split()[1]) for line in lines if line.startswith("callback ")), default=0.005)
            gap = 1000 * (longest_gap.value - STEP_SECONDS)
            print(
                f"{name:<22}{gap:>13.0f} ms{1000 * callback:>7.0f} ms{peak - before:>6} MB  {outcome}",
                flush=True,
            )
        watcher.cancel()
    if set(names) == INPUTS.keys() - WITH_TWO_MODELS:
        await asyncio.sleep(SETTLE_SECONDS)
        print(f"memory afterwards: {megabytes() - at_rest:+} MB")


def serve_and_measure(store, names, flags):
    with tempfile.TemporaryDirectory() as folder:
        redis = RedisServer(Path(folder), "everysec") if store == "redis" else None
        flags, longest_gap = [*flags, *(["--redis-url", redis.url] if redis else [])], multiprocessing.Value("d")
        try:
            with MeasuredServer(Path(folder), *flags, module="tests.measure.neighbour") as server:
                listener = multiprocessing.Process(target=listen, args=(server.url, longest_gap), daemon=True)
                listener.start()
                asyncio.run(measure(server, names, longest_gap, partial(store_megabytes, Path(folder), redis)))
                assert listener.is_alive(), "the quiet identity's reply broke off"
                listener.kill()
        finally:
            if redis:
                redis.kill()


def main(store="sqlite", *chosen):
    if store not in ("sqlite", "redis") or not set(chosen) <= INPUTS.keys():
        sys.exit(f"expected sqlite or redis, and then any of: {' '.join(INPUTS)}")
    print(f"{'input':<22}{'gap over a step':>16}{'callback':>10}{'memory':>9}  outcome", flush=True)
    for flags in ([], TWO_MODELS):
        if names := [name for name in chosen or INPUTS if (name in WITH_TWO_MODELS) == bool(flags)]:
            serve_and_measure(store, names, flags)


if __name__ == "__main__":
    serve_and_time_callbacks(sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main(*sys.argv[1:])
