"""Scenarios in which KV must come from somewhere else: a lower tier, or another session."""

import asyncio
import random
import subprocess
from contextlib import AsyncExitStack

from warmchat.bench import texts
from warmchat.bench.samples import Sample, Setup, first_token
from warmchat.bench.scenarios import HISTORY_REPLY
from warmchat.bench.targets import BenchError, Native, Target

ROTATION, ROTATION_FITS, LAPS = 32, 4, 2
IDLE_SECONDS = 1.5


async def system(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    length = setup.history // 2
    prompt, cold = texts.opening(rng, setup.sentences(length)), f"first token with a new {length:,}-token system prompt"
    async with target.conversation(prompt) as first, target.conversation(prompt) as second:
        unknown = await first.say(texts.question(rng), 4)
        await asyncio.sleep(IDLE_SECONDS)
        known = await second.say(f"Tell me: {texts.question(rng)}", 4)
    return [first_token(cold, unknown), first_token("first token of a new session with that prompt", known, cold)]


async def _come_back(target: Target, rng: random.Random, setup: Setup, after: str) -> list[Sample]:
    """The time runs from opening the socket, so nothing is gained by a head start."""
    async with target.conversation() as chat, AsyncExitStack() as others:
        cold = await chat.say(texts.opening(rng, setup.sentences(setup.history)), HISTORY_REPLY)
        await asyncio.sleep(IDLE_SECONDS)
        await chat.leave()
        if after == "a restart":
            if (await asyncio.to_thread(subprocess.run, setup.restart or "", shell=True)).returncode:
                raise BenchError("--restart: the command failed")
        else:
            for _ in range(setup.cache_tokens // setup.history + 1):
                other = await others.enter_async_context(target.conversation())
                await other.say(texts.opening(rng, setup.sentences(setup.history)), 1)
        await asyncio.sleep(IDLE_SECONDS)
        back = await chat.say(texts.follow_up(rng), 4)
    name = f"cold prefill of {setup.history:,} tokens, before {after}"
    return [first_token(name, cold), first_token(f"first token on returning after {after}", back, name)]


async def evicted(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    return await _come_back(target, rng, setup, "eviction") if isinstance(target, Native) else []


async def restart(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    return await _come_back(target, rng, setup, "a restart") if isinstance(target, Native) else []


async def rotation(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    """Each session starts at a quarter of the device's cache."""
    history = reused = 0
    async with AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(target.conversation()) for _ in range(ROTATION)]
        sentences = setup.sentences(setup.cache_tokens // ROTATION_FITS)
        last = [await chat.say(texts.opening(rng, sentences), 4) for chat in chats]
        for index, chat in [*enumerate(chats)] * LAPS:
            earlier = last[index].prompt_tokens + last[index].completion_tokens
            last[index] = await chat.say(texts.question(rng), 4)
            history, reused = history + earlier, reused + min(earlier, last[index].cached_tokens or 0)
    return [
        Sample(f"history reused, {ROTATION} sessions in rotation", "%", 100 * reused / history, {"tokens": history})
    ]
