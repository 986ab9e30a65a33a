"""A scenario in which the prompt parts from what the server last saw, which a recurrent state cannot be cut back to."""

import asyncio
import random

from warmchat.bench import texts
from warmchat.bench.keeping_warm import IDLE_SECONDS
from warmchat.bench.samples import Sample, Setup, first_token
from warmchat.bench.scenarios import HISTORY_REPLY
from warmchat.bench.targets import Target

EXCHANGES = 8
EDITED = {"third last": 3, "eighth last": 8}  # user messages, counted from the end


async def edit(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    """Each reply's `prompt_tokens` less its `cached_tokens` is what the server computed."""
    replies = {}
    async with target.conversation() as chat:
        for _ in range(EXCHANGES):
            await chat.say(texts.opening(rng, setup.sentences(setup.history // EXCHANGES)), HISTORY_REPLY)
        follow_up = texts.follow_up(rng)
        await asyncio.sleep(IDLE_SECONDS)
        replies["a follow-up"] = await chat.say(follow_up, HISTORY_REPLY)
        chat.go_back(1)
        await asyncio.sleep(IDLE_SECONDS)
        replies["a regenerate"] = await chat.say(follow_up, HISTORY_REPLY)
        gone = 0
        for name, back in EDITED.items():
            chat.go_back(back - gone)
            gone = back - 1
            await asyncio.sleep(IDLE_SECONDS)
            replies[f"an edit of the {name} message"] = await chat.say(texts.follow_up(rng), HISTORY_REPLY)
    return [first_token(f"first token of {name}, in {EXCHANGES} exchanges", timed) for name, timed in replies.items()]
