"""Scenarios that make the same replies with speculation and without. A peer speculates as it was started."""

import random

from warmchat.bench import texts
from warmchat.bench.samples import Sample, Setup, decoding
from warmchat.bench.targets import Native, Target, Timed

OPEN_PROMPTS = 4  # in each round
OPEN_TEMPERATURE = 0.7  # greedy replies of a small model repeat themselves, which would flatter the lookup


async def _both_ways(
    target: Target, rng: random.Random, name: str, prompts: list[str], tokens: int, temperature: float
) -> list[Sample]:
    replies: dict[bool, list[Timed]] = {False: [], True: []}
    for prompt in prompts:
        seed, ways = rng.randrange(2**31), rng.sample([False, True], 2)
        for speculate in ways if isinstance(target, Native) else [True]:
            async with target.conversation() as chat:
                timed = await chat.say(prompt, tokens, speculate=speculate, temperature=temperature, seed=seed)
            replies[speculate].append(timed)
    plain = [decoding(f"{name}, plain", replies[False])] if replies[False] else []
    return [*plain, decoding(name, replies[True], f"{name}, plain")]


async def quote(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    return await _both_ways(target, rng, "decode, rewriting a text", texts.REWRITES, setup.reply, 0)


async def chat(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    pool = setup.prompts or texts.OPEN_QUESTIONS
    prompts = rng.sample(pool, min(OPEN_PROMPTS, len(pool)))
    return await _both_ways(target, rng, "decode, open chat", prompts, setup.reply, OPEN_TEMPERATURE)
