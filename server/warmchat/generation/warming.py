"""Runs a model a few times before it serves anyone, and learns from that what a step costs."""

import time
from dataclasses import dataclass

from warmchat.cache.interface import EVERYONE, NO_SESSION, Cache, Claim
from warmchat.engine.sampling import Sampling, choose
from warmchat.runners.interface import Runner, Segment

ROWS = 8
TRIES = 4
LONGEST_SECONDS = 2.0
LEAST_ROW_COST = 0.005


@dataclass(frozen=True, slots=True)
class Costs:
    step: float  # seconds for a step of one row
    row: float  # what each further row adds, as a share of that


def warm_up(runner: Runner, cache: Cache) -> Costs:
    rows = min(ROWS, cache.capacity, runner.step_tokens)
    best, deadline = {1: float("inf"), rows: float("inf")}, time.monotonic() + LONGEST_SECONDS
    for attempt in range(TRIES):
        for count in best:
            lease = cache.acquire([0] * count, Claim(EVERYONE, NO_SESSION))
            assert lease
            started = time.perf_counter()
            logits = runner.submit([Segment([0] * count, 0, lease.pages, count)]).collect()
            best[count] = min(best[count], time.perf_counter() - started)
            cache.release(lease, [])
        if attempt and time.monotonic() > deadline:
            break
    choose(logits[0], Sampling(temperature=1), 0)
    return Costs(best[1], max(LEAST_ROW_COST, (best[rows] / best[1] - 1) / (rows - 1)))
