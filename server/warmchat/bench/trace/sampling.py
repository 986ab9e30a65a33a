"""Chooses a part of a trace that shares as much as the whole does.

A trace's first requests would not do, as few conversations get a second turn among them. So whole conversations are
drawn, from all of its time.
"""

import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from warmchat.bench.trace.file import BLOCK_TOKENS, TracedRequest

DRAWS = 200
FEWEST_CONVERSATIONS = 4  # in a sample, so a block that more than a quarter of it would share is a common opening


def possible_share(requests: Sequence[TracedRequest]) -> float:
    """The share of prompt tokens that are in a block of an earlier request."""
    seen, shared = set[int](), 0
    for request in requests:
        shared += min(request.input_length, BLOCK_TOKENS * len(seen.intersection(request.hash_ids)))
        seen.update(request.hash_ids)
    return shared / sum(request.input_length for request in requests)


def sample(requests: Sequence[TracedRequest], count: int, whole: Sequence[TracedRequest]) -> list[TracedRequest]:
    """Up to `count` of `requests`, always the same. Of many draws, it is the one most like the `whole` trace."""
    if len(requests) <= count:
        return list(requests)
    conversations, rng = _conversations(requests, max(1, count // FEWEST_CONVERSATIONS)), random.Random(0)
    share, mean_length = possible_share(whole), _mean_length(whole)

    def difference(drawn: list[TracedRequest]) -> float:
        return abs(possible_share(drawn) - share) / (share or 1) + abs(_mean_length(drawn) - mean_length) / mean_length

    draws = ([requests[index] for index in _draw(conversations, count, rng)] for _ in range(DRAWS))
    return min(draws, key=difference)


def _mean_length(requests: Sequence[TracedRequest]) -> float:
    return statistics.fmean(request.input_length for request in requests)


def _conversations(requests: Sequence[TracedRequest], longest: int) -> list[list[int]]:
    """The requests' indexes, grouped by their first block that at most `longest` requests have."""
    uses = Counter(block for request in requests for block in request.hash_ids)
    groups: dict[int | tuple[int], list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        groups[next((block for block in request.hash_ids if uses[block] <= longest), (index,))].append(index)
    return list(groups.values())


def _draw(conversations: list[list[int]], count: int, rng: random.Random) -> list[int]:
    drawn: list[int] = []
    for conversation in rng.sample(conversations, min(count, len(conversations))):
        drawn += conversation[: count - len(drawn)]
    return sorted(drawn)
