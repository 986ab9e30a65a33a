"""Warms a runner up, and measures what a step and each extra token in it cost, which limits speculation and batches."""

import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

from warmchat.cache.interface import Cache
from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey
from warmchat.engine.costs import EARLY_TOKENS, TokenCost
from warmchat.engine.scheduler import DEFAULT_MAX_RUNNING
from warmchat.runners.interface import Accelerated, Runner, Segment, fast_parts
from warmchat.runners.probe import probe_tokens
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose

DeviceTurn = Callable[[], AbstractContextManager[None]]  # see `DeviceLock.turn`

LATE_TOKENS = 12
TRIES = 4
MAX_SECONDS = 2.0
MIN_EARLY_COST, MIN_LATE_COST = 0.03, 0.005  # floors, as each token also costs host time that is not measured

# These size batches on a GPU. A prompt's chunk delays running replies by about this long, or two steps if that is more.
PREFILL_PAUSE_SECONDS = 0.025
FULL_BATCH_SECONDS = 0.05  # for the matrix products of a token for each running reply
MOST_RUNNING = 512  # the tokens of the largest CUDA graph
PROFILED_TOKENS, TOKEN_MULTIPLE = 1024, 64


@dataclass(frozen=True, slots=True)
class StepCosts:
    step: float  # seconds for a step of one token
    token: TokenCost


def profile_steps(runner: Runner, cache: Cache, device_turn: DeviceTurn = nullcontext) -> StepCosts:
    if isinstance(runner, Accelerated):
        runner.warm_up()
    max_tokens = min(EARLY_TOKENS + LATE_TOKENS, cache.capacity, runner.step_tokens)
    best, deadline = dict.fromkeys((1, EARLY_TOKENS, max_tokens), float("inf")), time.monotonic() + MAX_SECONDS
    for attempt in range(TRIES):
        for count in best:
            tokens = probe_tokens(runner.vocabulary, count)  # varied, so that they are routed to different experts
            allocation = cache.acquire(tokens, CacheKey(NO_SALT, NO_SESSION))
            assert allocation
            # Save a recurrent state for each token while slots last, as a step with draft tokens does.
            states = cache.plan_states(allocation, tokens, range(1), count - 1)
            segment = Segment(tokens, 0, allocation.pages, count, states=states)
            with device_turn():
                started = time.perf_counter()
                # Fetch only the last token's logits, since a runner that samples on the device fetches none.
                logits = runner.submit([segment]).collect(count - 1)
                best[count] = min(best[count], time.perf_counter() - started)
            cache.release(allocation, [])
        if attempt and time.monotonic() > deadline:
            break
    choose(logits[0], SamplingParams(temperature=1), 0)  # warms the sampler up
    early = (best[EARLY_TOKENS] - best[1]) / best[1] / (EARLY_TOKENS - 1)
    late = max(MIN_LATE_COST, (best[max_tokens] - best[EARLY_TOKENS]) / best[1] / (max_tokens - EARLY_TOKENS))
    return StepCosts(best[1], TokenCost(min(late, max(MIN_EARLY_COST, early)), late))


@dataclass(frozen=True, slots=True)
class BatchSizes:
    prefill_chunk: int  # see `Runner.shared_step_tokens`
    max_running: int


def size_batches(runner: Runner, cache: Cache, context: int, step_seconds: float) -> BatchSizes:
    """With our attention kernel, time a prefill and size the batches from it. Other runners have fixed sizes."""
    if not fast_parts(runner).get("attention"):
        return BatchSizes(runner.shared_step_tokens, DEFAULT_MAX_RUNNING)
    assert cache.memory
    length = min(PROFILED_TOKENS, context, runner.step_tokens)
    prompt = Segment(probe_tokens(runner.vocabulary, length), 0, [0] * -(-length // cache.memory.page_size))
    batch = [replace(prompt, read_only=True)] * (min(PROFILED_TOKENS, runner.step_tokens) // length)
    seconds = min(timeit.repeat(lambda: runner.submit(batch).collect(), number=1, repeat=TRIES))
    return batch_sizes(step_seconds, seconds / (length * len(batch)))


def batch_sizes(step_seconds: float, token_seconds: float) -> BatchSizes:
    def tokens_in(seconds: float) -> int:
        return max(1, int(seconds / token_seconds) // TOKEN_MULTIPLE) * TOKEN_MULTIPLE

    prefill_chunk = tokens_in(max(PREFILL_PAUSE_SECONDS, 2 * step_seconds))
    return BatchSizes(prefill_chunk, min(MOST_RUNNING, tokens_in(FULL_BATCH_SECONDS)))
