"""One core's steps early and late in a context: `python -m tests.measure.long_context MODEL [POSITION]`.

The fused runner is timed by its CPU time, at each `--kv-precision`. The history is copies of one page, so nothing waits
for a long prefill.
"""

import sys
import time
from contextlib import closing

from warmchat.cache.types import StatePlan
from warmchat.models.files.locate import find_checkpoint
from warmchat.runners.choice import best_choice
from warmchat.runners.cpu.kernels.target import HOST, PAGE
from warmchat.runners.interface import Segment
from warmchat.serving.load.kv_memory import full_context_bytes
from warmchat.serving.load.runner_loading import load_runner
from warmchat.settings import Settings

ROUNDS = {1: 15, 40: 3}  # for each number of tokens in a step


def step_seconds(runner, start, count, pages):
    segment = Segment(list(range(count)), start, pages, states=StatePlan(0, {start + count: 0}))
    started = time.thread_time()
    runner.submit([segment]).collect()
    return time.thread_time() - started


def measure(runner, position):
    pages = range((position + max(ROUNDS)) // PAGE + 1)
    cache = runner.open_cache(full_context_bytes(runner, len(pages) * PAGE))
    step_seconds(runner, 0, PAGE, pages)
    for page in pages[1:]:
        cache.memory.copy(0, page)
    for count, rounds in ROUNDS.items():
        early, late = (min(step_seconds(runner, at, count, pages) for _ in range(rounds)) for at in (PAGE, position))
        print(f"  a step of {count}: {1000 * early:.1f} ms at {PAGE}, {1000 * late:.1f} ms at {position:,}")


def main(model, position=7000):
    choice = best_choice(find_checkpoint(model, lambda *_: None), "cpu", "auto")
    for name, each in {"auto": choice, "int8": choice.with_int8_kv()}.items():
        with closing(load_runner(each, Settings(device="cpu", threads=1), lambda *_: None)) as runner:
            print(f"{HOST.instructions.name}, --kv-precision {name}, {runner.token_bytes:,} bytes a token")
            measure(runner, int(position))


if __name__ == "__main__":
    main(*sys.argv[1:])
