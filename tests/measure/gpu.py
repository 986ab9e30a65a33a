"""The engine on a GPU, beside transformers: `python -m tests.measure.gpu`. It needs no network.

The model has Llama-3.1-8B's shape and random weights. Nothing speculates. Each figure is a median.
"""

import random
import statistics
import sys
import time
from dataclasses import dataclass

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, DynamicCache, GenerationConfig, LlamaConfig

from tests.support.device import DEVICE
from tests.support.engines import Driver
from warmchat.runners.cuda.part_checks import switch_on_parts
from warmchat.runners.interface import FAST_PARTS


@dataclass(frozen=True)
class Scale:
    shape: tuple  # layers, hidden, heads, KV heads, MLP, vocabulary
    precision: str
    history: int
    follow_up: int
    sessions: int
    session_history: int
    reply: int
    rounds: int


LLAMA_8B = Scale((32, 4096, 32, 8, 14336, 128256), "bfloat16", 8000, 64, 64, 1000, 128, 3)
TINY = Scale((1, 32, 2, 1, 64, 100), "float32", 48, 4, 2, 3, 3, 1)  # to test this file


def timed(work):
    synchronise = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronise()
    started = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - started


class Trial:
    def __init__(self, scale):
        self.scale, self.rng = scale, random.Random(0)
        names = (
            "num_hidden_layers",
            "hidden_size",
            "num_attention_heads",
            "num_key_value_heads",
            "intermediate_size",
            "vocab_size",
        )
        sizes = dict(zip(names, scale.shape, strict=True))
        config = LlamaConfig(
            **sizes, max_position_embeddings=131072, eos_token_id=None, bos_token_id=None, pad_token_id=0
        )
        with torch.device(DEVICE):
            self.model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, scale.precision)).eval()

    def tokens(self, count):
        return self.rng.choices(range(1, self.scale.shape[-1]), k=count)

    def median(self, once):
        """The first round warms up."""
        return statistics.median([once() for _ in range(1 + self.scale.rounds)][1:])

    def ceiling(self):
        memory = torch.zeros(1 << (30 if DEVICE == "cuda" else 16), device=DEVICE)
        bandwidth = self.median(lambda: 10 * memory.nbytes / timed(lambda: [memory.sum() for _ in range(10)]))
        weights = sum(each.nbytes for each in self.model.parameters()) - self.model.get_input_embeddings().weight.nbytes
        return {"read bandwidth, GB/s": bandwidth / 1e9, "decode ceiling, tokens/s": bandwidth / weights}

    def generate(self, tokens, count, cache=None):
        inputs = torch.tensor([tokens], device=DEVICE)
        kept = {} if cache is None else {"past_key_values": cache}
        return timed(lambda: self.model.generate(inputs, max_new_tokens=count, do_sample=False, **kept))

    def transformers(self):
        scale, history, cache = self.scale, self.tokens(self.scale.history), DynamicCache()
        short = self.tokens(scale.follow_up)
        self.generate(history, 1, cache)

        def follow_up():
            seconds = self.generate(history + self.tokens(scale.follow_up), 1, cache)
            cache.crop(-scale.follow_up)
            return 1000 * seconds

        def crowd():
            prompts = [self.tokens(scale.session_history) for _ in range(scale.sessions)]
            blocks = scale.sessions * ((scale.session_history + scale.reply) // 256 + 2)
            batching = ContinuousBatchingConfig(block_size=256, num_blocks=blocks, max_batch_tokens=2048)
            generation = GenerationConfig(max_new_tokens=scale.reply, do_sample=False, eos_token_id=-1, pad_token_id=0)
            replies = self.model.generate_batch(prompts, generation, batching, record_timestamps=True).values()
            return steady_rate([reply.timestamps for reply in replies])

        return {
            "generate(): decode, tokens/s": self.median(lambda: scale.reply / self.generate(short, scale.reply)),
            "generate(): follow-up's first token, ms": self.median(follow_up),
            "continuous batching: many sessions, tokens/s": crowd(),
        }

    def warmchat(self):
        from warmchat.runners.cuda.runner import CudaRunner

        scale, runner = self.scale, CudaRunner(self.model, DEVICE, self.scale.precision)
        if DEVICE == "cuda":
            switch_on_parts(runner, self.model.config, scale.history, ())
        for part in FAST_PARTS if DEVICE == "cpu" else ():
            runner.switch(part, True)
        print("fast parts:", runner.parts, flush=True)

        def engine(tokens):
            driver = Driver(runner, tokens)
            if DEVICE == "cuda":
                runner.warm_up()
            return driver

        def arrivals(prompts, count, **sampling):
            turns = [driver.add(prompt, count, str(self.rng.random()), **sampling) for prompt in prompts]
            driver.finish()
            assert all(turn.reason == "length" for turn in turns)
            return [turn.times for turn in turns]

        def first_token(prompt, cached):
            started, turn = time.perf_counter(), driver.run(prompt, 1)
            assert turn.cached >= cached
            return 1000 * (turn.times[0] - started)

        def crowd():
            """Its prompts are read first, as the peer's time for them is not counted either."""
            prompts = [self.tokens(scale.session_history) for _ in range(scale.sessions)]
            arrivals(prompts, 1)
            return steady_rate(arrivals(prompts, scale.reply))

        def brought_back():
            for _ in range(2):
                first_token(self.tokens(scale.history), 0)
            driver.cache.forget("nobody").result()
            assert not any(node.tokens == history[:32] for node in driver.cache.device.index.by_digest.values())
            return first_token(history + self.tokens(1), scale.history)

        driver = engine(scale.sessions * (scale.session_history + scale.reply + 64) + scale.history)
        history = self.tokens(scale.history)
        results = {
            "decode, tokens/s": self.median(lambda: steady_rate(arrivals([self.tokens(scale.follow_up)], scale.reply))),
            "decode with top_p, tokens/s": self.median(
                lambda: steady_rate(arrivals([self.tokens(scale.follow_up)], scale.reply, temperature=0.6, top_p=0.9))
            ),
            "many sessions, tokens/s": self.median(crowd),
            "recomputing the history, ms": self.median(lambda: first_token(self.tokens(scale.history), 0)),
        }
        first_token(history, 0)
        results["follow-up's first token, ms"] = self.median(
            lambda: first_token(history + self.tokens(scale.follow_up), scale.history)
        )
        driver = engine(scale.history + 64)
        pages = driver.cache.capacity // driver.cache.memory.page_size
        driver.cache.add_tiers(4 * pages, None, 0, driver.cache.capacity)
        first_token(history, 0)
        results["bringing it back from host memory, ms"] = self.median(brought_back)
        driver.engine.close()
        return results


def steady_rate(replies):
    """Tokens a second, while every reply is running."""
    start, end = max(times[0] for times in replies), min(times[-1] for times in replies)
    if end <= start:  # they never all ran at once
        start, end = min(times[0] for times in replies), max(times[-1] for times in replies)
    return sum(start < moment <= end for times in replies for moment in times) / (end - start)


def measure(scale):
    torch.backends.cuda.enable_cudnn_sdp(False)  # or the peer would plan afresh for every length
    trial, results = Trial(scale), {}
    for part in (trial.ceiling, trial.warmchat, trial.transformers):
        for name, value in part().items():
            results[name] = value
            print(f"{name:<48}{value:10.1f}", flush=True)
    results["decode as a share of the ceiling, %"] = (
        100 * results["decode, tokens/s"] / results["decode ceiling, tokens/s"]
    )
    return results


if __name__ == "__main__":
    if DEVICE != "cuda":
        sys.exit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    found = measure(LLAMA_8B)
    print(f"decode: {found['decode as a share of the ceiling, %']:.0f}% of the ceiling, ", end="")
    print(f"{found['decode, tokens/s'] / found['generate(): decode, tokens/s']:.1f}x generate()")
    sooner = found["recomputing the history, ms"] / found["bringing it back from host memory, ms"]
    print(f"host memory: {sooner:.1f}x sooner than recomputing")
