"""Prompts for the benchmark. Each is new, so that no cache has seen it, and the same for every server in a round."""

import random

PEOPLE = ["The baker", "A young engineer", "The old captain", "Our neighbour", "The teacher", "A tired doctor"]
ACTIONS = ["repaired", "painted", "carried", "counted", "described", "borrowed", "measured", "photographed"]
THINGS = ["the wooden boat", "a box of letters", "the garden wall", "three small clocks", "the broken radio"]
PLACES = ["near the river", "behind the station", "in the market", "on the north hill", "under the bridge"]
TIMES = ["before sunrise", "after the storm", "on Monday", "during the festival", "late that winter"]
# A request that keeps a model writing until the token limit.
ASK = "Write a very long story about this, in at least ten paragraphs."


def passage(rng: random.Random, sentences: int) -> str:
    parts = (PEOPLE, ACTIONS, THINGS, PLACES, TIMES)
    return " ".join(" ".join(rng.choice(words) for words in parts) + "." for _ in range(sentences))


def opening(rng: random.Random, sentences: int) -> str:
    return f"{rng.randrange(10**6):06}: {passage(rng, sentences)} {ASK}"


def follow_up(rng: random.Random) -> str:
    """About 40 tokens with a chat template's own."""
    return f"{passage(rng, 1)} Now write a much longer story about that, in at least ten paragraphs."
