"""Warms a runner up, and measures what a step and each extra token in it cost, which limits speculation and batches."""

import itertools
import time
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from warmchat.cache.interface import Cache
from warmchat.cache.types import NO_SALT, NO_SESSION, CacheKey
from warmchat.engine.costs import TokenCost
from warmchat.engine.scheduler import DEFAULT_MAX_RUNNING
from warmchat.engine.speculative.head_drafter import FEWEST_IDS
from warmchat.runners.interface import Accelerated, HeadInput, Runner, Segment, fast_parts
from warmchat.runners.probe import probe_tokens
from warmchat.sampling.gumbel import gumbel_two_best
from warmchat.serving.local_model import LoadedHead, LocalModel

DeviceTurn = Callable[[], AbstractContextManager[None]]  # see `DeviceLock.turn`

STEP_SIZES = (1, 4, 6, 8, 12, 16)
HISTORY, HISTORY_STEP = 2048, 8  # the length at which attention's cost is measured, and the step's size
TRIES = 4
MAX_SECONDS = 1.0
MIN_TOKEN_COST = 0.005  # every token also costs time on the host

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
    sizes = tuple(dict.fromkeys(min(size, cache.capacity, runner.step_tokens) for size in STEP_SIZES))
    shapes = [(size, 0) for size in sizes]
    if runner.name == "fused" and HISTORY_STEP in sizes:  # elsewhere attention is a small part of a short step
        shapes += [(1, HISTORY), (HISTORY_STEP, HISTORY)]
    best, deadline = dict.fromkeys(shapes, float("inf")), time.monotonic() + MAX_SECONDS
    for attempt in range(TRIES):
        for shape in shapes:
            best[shape] = min(best[shape], _time_step(runner, cache, *shape, device_turn))
        if attempt and time.monotonic() > deadline:
            break
    step, costs = best[1, 0], [1.0]
    for earlier, size in itertools.pairwise(sizes):
        # Noise only ever adds time, so a larger step's is a bound.
        measured = min(best[larger, 0] for larger in sizes if larger >= size) / step
        costs.append(max(measured, costs[-1] + MIN_TOKEN_COST * (size - earlier)))
    attention = 0.0
    if (1, HISTORY) in best:
        short, long = (best[HISTORY_STEP, history] - best[1, history] for history in (0, HISTORY))
        attention = max(0.0, long - short) / step / (HISTORY_STEP - 1) / HISTORY
    return StepCosts(step, TokenCost(sizes, tuple(costs), attention) if len(sizes) > 1 else TokenCost())


def time_one_token(
    runner: Runner, cache: Cache, device_turn: DeviceTurn = nullcontext, tries: int = 2 * TRIES
) -> float:
    if isinstance(runner, Accelerated):
        runner.warm_up()
    return min(_time_step(runner, cache, 1, 0, device_turn) for _ in range(tries))


def _time_step(runner: Runner, cache: Cache, count: int, history: int, device_turn: DeviceTurn) -> float:
    tokens = probe_tokens(runner.vocabulary, count)  # they differ, so that they are routed to different experts
    allocation = cache.acquire(tokens, CacheKey(NO_SALT, NO_SESSION))
    assert allocation
    # Like draft tokens, each saves a recurrent state, as far as there are slots.
    states = cache.plan_states(allocation, tokens, range(1), count - 1)
    segment = Segment(tokens, 0, allocation.pages, count, states=states)
    if history:  # one page stands for all of it
        pages = allocation.pages[:1] * (history + count)
        segment = replace(segment, start=history, pages=pages, read_only=True)
    with device_turn():
        started = time.perf_counter()
        # Fetch only the last token's logits, since a runner that samples on the device fetches none.
        runner.submit([segment]).collect(count - 1)
        seconds = time.perf_counter() - started
    cache.release(allocation, [])
    return seconds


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


def with_measured_head(model: LocalModel, loaded: LoadedHead, device_turn: DeviceTurn) -> LocalModel:
    """Time its step against the target's, and run its first-use costs now, not in a reply."""
    allocation = model.cache.acquire([0, 0], CacheKey(NO_SALT, NO_SESSION))
    assert allocation
    batch = [HeadInput(0, np.ones(loaded.hidden, np.float32), 1, 0, allocation.pages, 0)]

    def step() -> None:
        gumbel_two_best(loaded.head.step(batch, 2 * FEWEST_IDS)[0][0], 1.0, 0, 0, model.noise_keys)

    step()
    with device_turn():
        seconds = min(timeit.repeat(step, number=1, repeat=TRIES))
    model.cache.release(allocation, [])
    return replace(model, head=replace(loaded, step_cost=seconds / model.step_time), notes={"draft": loaded.name})
