"""Plain speed, with no speculation or typing. A scenario runs once on one server, and gives its samples."""

import asyncio
import random
import subprocess
import sys
import time
from dataclasses import replace

from warmchat.bench import texts
from warmchat.bench.samples import Sample, Setup, decoding, first_token, total_rate
from warmchat.bench.targets import Target, Timed

SESSIONS = 8
HISTORY_REPLY = 16
BUSY_SECONDS = 300  # the busy process ends by itself, should the benchmark be killed
BUSY_REPLY = 32


async def one_reply(target: Target, prompt: str, tokens: int) -> Timed:
    async with target.conversation() as chat:
        return await chat.say(prompt, tokens)


async def calibrate(target: Target, setup: Setup) -> Setup:
    """Find how long our sentences are in this model's tokens."""
    few, more = [(await one_reply(target, texts.opening(random.Random(0), n), 1)).prompt_tokens for n in (0, 10)]
    return replace(setup, opening_tokens=few, sentence_tokens=(more - few) / 10)


async def short(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    return [decoding("decode, short chat", [await one_reply(target, texts.opening(rng, 1), setup.reply)])]


async def long(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    async with target.conversation() as chat:
        cold = await chat.say(texts.opening(rng, setup.sentences(setup.history)), HISTORY_REPLY)
        warm = await chat.say(texts.follow_up(rng), setup.reply)
    return [
        first_token(f"cold prefill of {setup.history:,} tokens", cold),
        first_token(f"first token of a follow-up at {setup.history:,}", warm),
        decoding(f"decode at {setup.history:,} tokens", [warm]),
    ]


async def many(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    prompts = [texts.opening(rng, 1) for _ in range(SESSIONS)]
    replies = await asyncio.gather(*(one_reply(target, prompt, setup.reply) for prompt in prompts))
    return [total_rate(f"total of {SESSIONS} sessions at once", replies)]


async def busy(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    """Only meaningful when the servers run on this machine."""
    program = f"import time\nwhile time.time() < {time.time() + BUSY_SECONDS}: pass"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            timed = await one_reply(target, texts.opening(rng, 1), min(setup.reply, BUSY_REPLY))
        finally:
            process.kill()
    return [decoding("decode beside a busy process", [timed])]
