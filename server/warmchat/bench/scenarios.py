"""What is measured. A scenario runs once on one server, and gives a value for each of its measures."""

import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from typing import Any

from warmchat.bench import texts
from warmchat.bench.targets import Target, Timed

SESSIONS = 8
HISTORY_REPLY = 16
BUSY_SECONDS = 300  # the busy process ends by itself, should the benchmark be killed
BUSY_REPLY = 32


@dataclass(frozen=True, slots=True)
class Sizes:
    history: int
    reply: int
    sentences: int = 0  # that make up the history; found by `calibrate`


@dataclass(frozen=True, slots=True)
class Sample:
    measure: str
    unit: str  # "ms", where less is better, or "tokens/s"
    value: float | None
    tokens: dict[str, Any]  # the counts behind it


def _sample(measure: str, unit: str, value: float | None, timed: Timed) -> Sample:
    return Sample(measure, unit, value, {name: count for name, count in asdict(timed).items() if "tokens" in name})


async def _one_reply(target: Target, prompt: str, tokens: int) -> Timed:
    async with target.conversation() as say:
        return await say(prompt, tokens)


async def calibrate(target: Target, sizes: Sizes) -> Sizes:
    """Find how many sentences make the history, in this model's tokens."""
    few, more = [(await _one_reply(target, texts.opening(random.Random(0), n), 1)).prompt_tokens for n in (0, 30)]
    sentences = max(1, round((sizes.history - few) * 30 / (more - few)))
    return Sizes(sizes.history, sizes.reply, sentences)


async def short(target: Target, rng: random.Random, sizes: Sizes) -> list[Sample]:
    timed = await _one_reply(target, texts.opening(rng, 1), sizes.reply)
    return [_sample("decode, short chat", "tokens/s", timed.decode_rate(), timed)]


async def long(target: Target, rng: random.Random, sizes: Sizes) -> list[Sample]:
    async with target.conversation() as say:
        cold = await say(texts.opening(rng, sizes.sentences), HISTORY_REPLY)
        warm = await say(texts.follow_up(rng), sizes.reply)
    return [
        _sample(f"cold prefill of {sizes.history:,} tokens", "ms", cold.first_token_ms(), cold),
        _sample(f"first token of a follow-up at {sizes.history:,}", "ms", warm.first_token_ms(), warm),
        _sample(f"decode at {sizes.history:,} tokens", "tokens/s", warm.decode_rate(), warm),
    ]


async def many(target: Target, rng: random.Random, sizes: Sizes) -> list[Sample]:
    prompts = [texts.opening(rng, 1) for _ in range(SESSIONS)]
    replies = await asyncio.gather(*(_one_reply(target, prompt, sizes.reply) for prompt in prompts))
    seconds = max(timed.arrivals[-1] for timed in replies if timed.arrivals) - min(timed.sent for timed in replies)
    total = sum(timed.completion_tokens for timed in replies)
    return [Sample(f"total of {SESSIONS} sessions at once", "tokens/s", total / seconds, {"completion_tokens": total})]


async def busy(target: Target, rng: random.Random, sizes: Sizes) -> list[Sample]:
    """Only meaningful when the servers run on this machine."""
    program = f"import time\nwhile time.time() < {time.time() + BUSY_SECONDS}: pass"
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            timed = await _one_reply(target, texts.opening(rng, 1), min(sizes.reply, BUSY_REPLY))
        finally:
            process.kill()
    return [_sample("decode beside a busy process", "tokens/s", timed.decode_rate(), timed)]


SCENARIOS: dict[str, Callable[[Target, random.Random, Sizes], Awaitable[list[Sample]]]] = {
    scenario.__name__: scenario for scenario in (short, long, many, busy)
}
