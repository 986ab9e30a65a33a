"""A family without a spec, quantised and in floats: `python -m tests.measure.own_layers MODEL [CANDIDATE ...]`.

A candidate is a precision, or a GGUF file of the same model. Each runs in a process of its own, and is compared with
the first, over this repository's README. The default is `float32 int8`.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from tests.support.engines import Driver
from tests.support.loading import find
from tests.support.models import logits_of
from warmchat.heap import release_freed_memory
from warmchat.models.tokenizer.loading import load_tokenizer
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings

PROMPT_TOKENS, REPLY_TOKENS = 256, 32


def measure(model, candidate):
    choice = {"model": candidate} if candidate.endswith(".gguf") else {"model": model, "precision": candidate}
    started = time.perf_counter()
    loaded = load_model(Settings(device="cpu", kv_memory="512MB", disk_cache=0, **choice), lambda *_: None)
    load_seconds, runner = time.perf_counter() - started, loaded.runner
    release_freed_memory()
    held, peak = psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    text = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    tokens = load_tokenizer(find(choice["model"])).encode(text)[:PROMPT_TOKENS]
    started = time.perf_counter()
    logits = logits_of(runner, tokens)
    prefill = PROMPT_TOKENS / (time.perf_counter() - started)
    driver, started = Driver(runner), time.perf_counter()
    decode = len(driver.run(tokens[:1], REPLY_TOKENS).tokens) / (time.perf_counter() - started)
    figures = f"load {load_seconds:.0f} s, memory {held >> 20}MB, peak {peak >> 20}MB"
    return logits, f"{runner.name}, {runner.precision}: {figures}, prefill {prefill:.0f}/s, decode {decode:.1f}/s"


def main(model, *candidates):
    first = None
    for candidate in candidates or ("float32", "int8"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            logits, figures = process.submit(measure, model, candidate).result()
        scores = torch.from_numpy(logits).log_softmax(-1)
        first = scores if first is None else first
        print(f"{figures}, KL {(first.exp() * (first - scores)).sum(-1).mean():.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
