"""Searches for the highest request rate that a server holds."""

import math
from collections.abc import Sequence

from warmchat.bench.trace.replay import Replay

PRECISION = 1.2  # the search ends when a rate that was missed is within this factor of one that was held
MOST_HALVINGS = 2  # each doubles a replay's time
MOST_DOUBLINGS = 6  # by then the requests come almost at once


def best(replays: Sequence[Replay]) -> Replay | None:
    return max((each for each in replays if each.held), key=lambda each: each.rate, default=None)


def next_rate(replays: Sequence[Replay]) -> float | None:
    """Double or halve the first rate until one is held and one is missed, and then bisect. None ends the search."""
    held, missed = best(replays), min((each.rate for each in replays if not each.held), default=None)
    if held and missed:
        return math.sqrt(held.rate * missed) if missed > PRECISION * held.rate else None
    if held:
        return 2 * held.rate if len(replays) <= MOST_DOUBLINGS else None
    return missed / 2 if missed and len(replays) <= MOST_HALVINGS else None
