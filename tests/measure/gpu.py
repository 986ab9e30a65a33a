"""The engine on a GPU, beside transformers: `python -m tests.measure.gpu PART`. It needs no network.

The model has Llama-3.1-8B's shape and random weights. Nothing speculates. Each figure is a median. One that cannot be
measured is reported, and the others still are.
"""

import json
import random
import statistics
import string
import sys
import time
import traceback
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, DynamicCache, GenerationConfig, LlamaConfig

from tests.support.device import DEVICE
from tests.support.engines import Driver
from tests.support.random_weights import FOUR_BITS, random_runner
from warmchat.output.vocabulary import Vocabulary
from warmchat.sampling.penalties import Penalties

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "vocab_size",
)
RECORD = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
SCHEMA = {"type": "array", "items": RECORD | {"required": ["name"], "additionalProperties": False}, "minItems": 50}


@dataclass(frozen=True)
class Scale:
    shape: tuple  # see SIZES
    precision: str
    history: int
    follow_up: int
    crowds: tuple
    session_history: int
    reply: int
    rounds: int


LLAMA_8B = Scale((32, 4096, 32, 8, 14336, 128256), "bfloat16", 8000, 64, (64, 256), 1000, 128, 3)
TINY = Scale((1, 128, 2, 1, 128, 300), "float16", 48, 2, (2,), 2, 3, 0)  # to test this file


def timed(work):
    synchronise = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None
    synchronise()
    started = time.perf_counter()
    work()
    synchronise()
    return time.perf_counter() - started


def steady_rate(replies):
    """Tokens a second, while every reply is running."""
    start, end = max(times[0] for times in replies), min(times[-1] for times in replies)
    if end <= start:  # they never all ran at once
        start, end = min(times[0] for times in replies), max(times[-1] for times in replies)
    return sum(start < moment <= end for times in replies for moment in times) / (end - start)


def made_up_vocabulary(size):
    """An end token, every byte, and random words."""
    rng, words = random.Random(0), dict.fromkeys(["<end>", *pre_tokenizers.ByteLevel.alphabet()])
    while len(words) < size:
        words[rng.choice(["", "Ġ"]) + "".join(rng.choices(string.ascii_letters, k=rng.randint(2, 9)))] = None
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return Vocabulary(tokenizer)


class Penalised:
    """`OptionsProcessor` with a repetition penalty and perhaps a grammar. That class needs pydantic."""

    def __init__(self, prompt, grammar):
        self._penalties, self._grammar = Penalties(prompt, repetition=1.05), grammar

    def edits(self, reply):
        allowed = self._grammar.allowed(reply) if self._grammar else None
        return self._penalties.edits(reply, np.zeros(0, np.int32), np.zeros(0, np.float32), allowed)


class Trial:
    def __init__(self, scale):
        self.scale, self.rng = scale, random.Random(0)
        self.config = LlamaConfig(
            **dict(zip(SIZES, scale.shape, strict=True)),
            max_position_embeddings=131072,
            eos_token_id=None,
            bos_token_id=None,
            pad_token_id=0,
        )

    def tokens(self, count):
        return self.rng.choices(range(1, self.config.vocab_size), k=count)

    def median(self, once):
        """A first round warms up."""
        return statistics.median([once() for _ in range(1 + self.scale.rounds)][-self.scale.rounds :])


class Warmchat(Trial):
    format = None

    def measures(self):
        yield "decode ceiling, tokens/s", self.ceiling
        yield "decode, tokens/s", self.decode
        yield "decode with top-p, tokens/s", lambda: self.decode(temperature=0.6, top_p=0.9)
        yield "follow-up's first token, ms", self.follow_up
        yield "recomputing the history, ms", self.recompute
        yield "bringing it back from host memory, ms", self.bring_back
        for sessions in self.scale.crowds:
            yield from self.crowd_measures(sessions)

    def crowd_measures(self, sessions):
        prompts = [self.tokens(self.scale.session_history) for _ in range(sessions)]
        yield f"{sessions} sessions, tokens/s", lambda: self.crowd(prompts, lambda *_: {})
        yield f"{sessions} with a penalty and top-p, tokens/s", lambda: self.crowd(prompts, self.penalised)
        if find_spec("llguidance"):
            yield f"{sessions} with a schema on a quarter too, tokens/s", lambda: self.crowd(prompts, self.constrained)
        else:
            print("Schemas are not measured, as llguidance is not installed.")

    @cached_property
    def runner(self):
        return random_runner(self.config, DEVICE, self.scale.precision, self.format)

    def engine(self, tokens):
        """The last one is kept, with its KV, if it is of this size."""
        if getattr(self, "_tokens", None) != tokens:
            if hasattr(self, "_driver"):
                self._driver.cache.close()
            self._tokens = self._driver = None
            self.runner.open_cache(0)
            self._tokens, self._driver = tokens, Driver(self.runner, tokens, max_running=max(self.scale.crowds))
            if DEVICE == "cuda":
                self.runner.warm_up()
        return self._driver

    def arrivals(self, driver, prompts, count, options):
        turns = [driver.add(prompt, count, str(at), **options(at, prompt)) for at, prompt in enumerate(prompts)]
        driver.finish()
        assert all(turn.reason == "length" for turn in turns) and all(self.runner.parts.values())
        return [turn.times for turn in turns]

    def first_token(self, driver, prompt, cached):
        started, turn = time.perf_counter(), driver.run(prompt, 1)
        assert turn.cached >= cached
        return 1000 * (turn.times[0] - started)

    def ceiling(self):
        """The bandwidth of a plain read, over the bytes of the matrices in 16 bits."""
        memory = torch.zeros(1 << (30 if DEVICE == "cuda" else 16), device=DEVICE)
        bandwidth = self.median(lambda: 10 * memory.nbytes / timed(lambda: [memory.sum() for _ in range(10)]))
        layers, hidden, heads, kv_heads, mlp, vocabulary = self.scale.shape
        layer_outputs = 2 * hidden + 2 * hidden // heads * kv_heads + 3 * mlp
        return bandwidth / (2 * hidden * (layers * layer_outputs + vocabulary))

    def decode(self, **sampling):
        driver, prompts = self.engine(3 * self.scale.history), [self.tokens(self.scale.follow_up)]
        return self.median(lambda: steady_rate(self.arrivals(driver, prompts, self.scale.reply, lambda *_: sampling)))

    def follow_up(self):
        driver, history = self.engine(3 * self.scale.history), self.tokens(self.scale.history)
        driver.run(history, 1)
        return self.median(lambda: self.first_token(driver, history + self.tokens(self.scale.follow_up), len(history)))

    def recompute(self):
        driver = self.engine(3 * self.scale.history)
        return self.median(lambda: self.first_token(driver, self.tokens(self.scale.history), 0))

    def bring_back(self):
        driver, history = self.engine(self.scale.history + 64), self.tokens(self.scale.history)
        cache = driver.cache
        pages = 4 * cache.capacity // cache.memory.page_size
        cache.memory.pin_host_memory(pages)
        cache.add_tiers(pages, None, 0, cache.capacity)
        driver.run(history, 1)

        def once():
            for _ in range(2):
                driver.run(self.tokens(len(history)), 1)
            assert not any(node.tokens == history[:32] for node in cache.device.index.by_digest.values())
            return self.first_token(driver, history + self.tokens(1), len(history))

        return self.median(once)

    def crowd(self, prompts, options):
        """The prompts are prefilled first, as the peer's time for them is not counted either."""
        driver = self.engine(len(prompts) * (self.scale.session_history + 2 * self.scale.reply + 64))
        self.arrivals(driver, prompts, 1, lambda *_: {})
        return self.median(lambda: steady_rate(self.arrivals(driver, prompts, self.scale.reply, options)))

    def penalised(self, index, prompt, grammar=None):
        return {"temperature": 0.7, "top_p": 0.9, "seed": index, "logits_processor": Penalised(prompt, grammar)}

    def constrained(self, index, prompt):
        grammar = None if index % 4 else self.grammars.compile(f"start: %json {json.dumps(SCHEMA)}")
        return self.penalised(index, prompt, grammar)

    @cached_property
    def grammars(self):
        from warmchat.constraints.grammar import GrammarCompiler

        return GrammarCompiler(made_up_vocabulary(self.config.vocab_size), self.config.vocab_size, [0])


class FourBits(Warmchat):
    format = FOUR_BITS

    def measures(self):
        prompts = [self.tokens(self.scale.session_history) for _ in range(self.scale.crowds[0])]
        yield "decode, tokens/s", self.decode
        yield "follow-up's first token, ms", self.follow_up
        yield "recomputing the history, ms", self.recompute
        yield f"{len(prompts)} sessions, tokens/s", lambda: self.crowd(prompts, lambda *_: {})


class Transformers(Trial):
    def measures(self):
        yield "generate(): decode, tokens/s", self.decode
        yield "generate(): follow-up's first token, ms", self.follow_up
        yield f"continuous batching: {self.scale.crowds[0]} sessions, tokens/s", self.crowd

    @cached_property
    def model(self):
        torch.backends.cuda.enable_cudnn_sdp(False)  # or it would plan afresh for every length
        with torch.device(DEVICE):
            return AutoModelForCausalLM.from_config(self.config, dtype=getattr(torch, self.scale.precision)).eval()

    def generate(self, tokens, count, **kept):
        model, inputs = self.model, torch.tensor([tokens], device=DEVICE)
        return timed(lambda: model.generate(inputs, max_new_tokens=count, do_sample=False, **kept))

    def decode(self):
        count = -(-self.scale.reply // 2)
        return self.median(lambda: count / self.generate(self.tokens(self.scale.follow_up), count))

    def follow_up(self):
        history, cache = self.tokens(self.scale.history), DynamicCache()
        self.generate(history, 1, past_key_values=cache)

        def once():
            seconds = self.generate(history + self.tokens(self.scale.follow_up), 1, past_key_values=cache)
            cache.crop(-self.scale.follow_up)
            return 1000 * seconds

        return self.median(once)

    def crowd(self):
        scale = self.scale
        prompts = [self.tokens(scale.session_history) for _ in range(scale.crowds[0])]
        blocks = len(prompts) * ((scale.session_history + scale.reply) // 256 + 2)
        batching = ContinuousBatchingConfig(block_size=256, num_blocks=blocks, max_batch_tokens=2048)
        generation = GenerationConfig(max_new_tokens=scale.reply, do_sample=False, eos_token_id=-1, pad_token_id=0)
        replies = self.model.generate_batch(prompts, generation, batching, record_timestamps=True).values()
        return steady_rate([reply.timestamps for reply in replies])


PARTS = {"bfloat16": Warmchat, "4-bit": FourBits, "transformers": Transformers}


def measure(trial):
    """Each figure by its name, or None if it failed."""
    results = {}
    for name, work in trial.measures():
        try:
            results[name] = work()
            print(f"{name:<52}{results[name]:10.1f}", flush=True)
        except Exception:
            results[name] = None
            print(f"{name:<52}    failed\n{traceback.format_exc(-3)}", flush=True)
    return results


if __name__ == "__main__":
    if DEVICE != "cuda" or len(sys.argv) != 2 or sys.argv[1] not in PARTS:
        sys.exit(f"This benchmark needs a CUDA device, and one of: {', '.join(PARTS)}")
    print(f"{sys.argv[1]} on {torch.cuda.get_device_name()}, with torch {torch.__version__}", flush=True)
    sys.exit(None in measure(PARTS[sys.argv[1]](LLAMA_8B)).values())
