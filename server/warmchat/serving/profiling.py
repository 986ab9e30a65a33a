"""Runs a model a few times before it serves anyone, and learns from that what a step costs."""

import time
from dataclasses import dataclass

from warmchat.cache.interface import NO_SALT, NO_SESSION, Cache, CacheKey
from warmchat.engine.costs import EARLY_TOKENS, TokenCost
from warmchat.runners.interface import Accelerated, Runner, Segment
from warmchat.sampling.params import SamplingParams
from warmchat.sampling.sampler import choose

LATE_ROWS = 12
TRIES = 4
LONGEST_SECONDS = 2.0
LEAST_EARLY_COST, LEAST_LATE_COST = 0.03, 0.005  # the host has work for each row too


@dataclass(frozen=True, slots=True)
class StepCosts:
    step: float  # seconds for a step of one row
    row: TokenCost


def profile_steps(runner: Runner, cache: Cache) -> StepCosts:
    if isinstance(runner, Accelerated):
        runner.rehearse()
    most = min(EARLY_TOKENS + LATE_ROWS, cache.capacity, runner.step_tokens)
    best, deadline = dict.fromkeys((1, EARLY_TOKENS, most), float("inf")), time.monotonic() + LONGEST_SECONDS
    for attempt in range(TRIES):
        for count in best:
            allocation = cache.acquire([0] * count, CacheKey(NO_SALT, NO_SESSION))
            assert allocation
            started = time.perf_counter()
            # Only one row is fetched, as a device that samples for itself fetches none.
            logits = runner.submit([Segment([0] * count, 0, allocation.pages, count)]).collect(count - 1)
            best[count] = min(best[count], time.perf_counter() - started)
            cache.release(allocation, [])
        if attempt and time.monotonic() > deadline:
            break
    choose(logits[0], SamplingParams(temperature=1), 0)
    early = (best[EARLY_TOKENS] - best[1]) / best[1] / (EARLY_TOKENS - 1)
    late = max(LEAST_LATE_COST, (best[most] - best[EARLY_TOKENS]) / best[1] / (most - EARLY_TOKENS))
    return StepCosts(best[1], TokenCost(min(late, max(LEAST_EARLY_COST, early)), late))
