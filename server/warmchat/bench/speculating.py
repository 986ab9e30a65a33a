"""Scenarios that make the same replies with speculation and without. A peer speculates as it was started."""

import asyncio
import random
from collections.abc import Awaitable, Callable

from warmchat.bench import texts
from warmchat.bench.samples import Sample, Setup, decoding, total_rate
from warmchat.bench.scenarios import HISTORY_REPLY, SESSIONS
from warmchat.bench.targets import Native, Target, Timed

OPEN_PROMPTS = 4  # in each round
OPEN_TEMPERATURE = 0.7  # greedy replies of a small model repeat themselves, which would flatter the lookup
HOT_TEMPERATURE = 1.5

Ask = Callable[[str, bool, int], Awaitable[Timed]]  # from a prompt, whether to speculate, and a seed


def open_questions(rng: random.Random, setup: Setup, count: int = OPEN_PROMPTS) -> list[str]:
    pool = setup.prompts or texts.OPEN_QUESTIONS
    return rng.sample(pool, min(count, len(pool)))


def _ways(target: Target, rng: random.Random) -> list[bool]:
    return rng.sample([False, True], 2) if isinstance(target, Native) else [True]


def _in_a_new_chat(target: Target, tokens: int, temperature: float) -> Ask:
    async def ask(prompt: str, speculate: bool, seed: int) -> Timed:
        async with target.conversation() as chat:
            return await chat.say(prompt, tokens, speculate=speculate, temperature=temperature, seed=seed)

    return ask


async def _both_ways(target: Target, rng: random.Random, name: str, prompts: list[str], ask: Ask) -> list[Sample]:
    replies: dict[bool, list[Timed]] = {False: [], True: []}
    for prompt in prompts:
        seed = rng.randrange(2**31)
        for speculate in _ways(target, rng):
            replies[speculate].append(await ask(prompt, speculate, seed))
    plain = [decoding(f"{name}, plain", replies[False])] if replies[False] else []
    return [*plain, decoding(name, replies[True], f"{name}, plain")]


async def quote(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    ask = _in_a_new_chat(target, setup.reply, 0)
    return await _both_ways(target, rng, "decode, rewriting a text", texts.REWRITES, ask)


async def chat(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    ask = _in_a_new_chat(target, setup.reply, OPEN_TEMPERATURE)
    return await _both_ways(target, rng, "decode, open chat", open_questions(rng, setup), ask)


async def chat_hot(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    name = f"decode, open chat at temperature {HOT_TEMPERATURE}"
    ask = _in_a_new_chat(target, setup.reply, HOT_TEMPERATURE)
    return await _both_ways(target, rng, name, open_questions(rng, setup), ask)


async def chat_long(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    async def ask(prompt: str, speculate: bool, seed: int) -> Timed:
        timed = await long.say(prompt, setup.reply, speculate=speculate, temperature=OPEN_TEMPERATURE, seed=seed)
        long.go_back(1)
        return timed

    async with target.conversation() as long:
        await long.say(texts.opening(rng, setup.sentences(setup.history)), HISTORY_REPLY)
        return await _both_ways(target, rng, f"decode, open chat at {setup.history:,}", open_questions(rng, setup), ask)


async def chat_many(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    name, ask = f"total of {SESSIONS} open chats at once", _in_a_new_chat(target, setup.reply, OPEN_TEMPERATURE)
    questions, seed = open_questions(rng, setup, SESSIONS), rng.randrange(2**31)
    prompts, samples = [questions[index % len(questions)] for index in range(SESSIONS)], []
    for speculate in _ways(target, rng):
        replies = await asyncio.gather(*(ask(prompt, speculate, seed + n) for n, prompt in enumerate(prompts)))
        samples.append(
            total_rate(name, replies, f"{name}, plain") if speculate else total_rate(f"{name}, plain", replies)
        )
    return samples
