"""The packed CPU runner against transformers' `generate()`: `python -m tests.measure.packed MODEL [PRECISION]`.

Both get the same random prompts in alternating rounds, and decode greedily. The engine has its default KV pool.
"""

import random
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from tests.support.engines import Driver
from warmchat.serving.load.loading import load_model
from warmchat.settings import Settings

ROUNDS, REPLY_TOKENS = 5, 32


class Clock:
    """A streamer for `generate()` that notes when each token comes. Its first call is for the prompt."""

    def __init__(self):
        self.times = []

    def put(self, _tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def with_generate(model, prompt):
    clock, lengths = Clock(), {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
    model.generate(torch.tensor([prompt]), do_sample=False, use_cache=True, streamer=clock, **lengths)
    return clock.times[1:]


def figures(run, *arguments):
    """Seconds to the first token, and tokens a second after it."""
    started = time.perf_counter()
    times = run(*arguments)
    return times[0] - started, (len(times) - 1) / (times[-1] - times[0])


def main(name, precision="float32"):
    loaded = load_model(Settings(model=name, device="cpu", precision=precision, disk_cache=0), lambda *_: None)
    assert loaded.runner.name == "packed"
    driver = Driver(loaded.runner, loaded.cache.capacity)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, precision))
    rng = random.Random(0)
    for length in (50, min(2000, loaded.context - REPLY_TOKENS)):
        ours, theirs = [], []
        for _ in range(ROUNDS):
            prompt = rng.choices(range(100, 4000), k=length)
            ours.append(figures(lambda tokens: driver.run(tokens, REPLY_TOKENS).times, prompt))
            theirs.append(figures(with_generate, model, prompt))
        (prefill, decode), (their_prefill, their_decode) = (
            map(statistics.median, zip(*rounds, strict=True)) for rounds in (ours, theirs)
        )
        print(f"{length} tokens: prefill {prefill:.2f} s against {their_prefill:.2f} ({their_prefill / prefill:.2f}x);")
        print(f"  decode {decode:.1f} tokens/s against {their_decode:.1f} ({decode / their_decode:.2f}x)")


if __name__ == "__main__":
    main(*sys.argv[1:])
