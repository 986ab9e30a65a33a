"""Scenarios in which people type. A peer cannot read ahead, so it gets each message whole."""

import asyncio
import random
from contextlib import AsyncExitStack

from warmchat.bench import texts
from warmchat.bench.samples import Sample, Setup, decoding, first_token
from warmchat.bench.scenarios import HISTORY_REPLY, one_reply
from warmchat.bench.speculating import OPEN_TEMPERATURE, open_questions
from warmchat.bench.targets import Conversation, Native, Target, Timed

TYPISTS = 8
TURNS = 12
SHORT_REPLY = 4
SENTENCE_TOKENS = 24
PAUSE_CHARACTERS = 5  # a pause is as long as typing this many: a second, at the default speed


async def _type(chat: Conversation, text: str, setup: Setup) -> None:
    for length in range(1, len(text) + 1) if chat.reads_ahead else ():
        await asyncio.sleep(1 / setup.typing_speed)
        chat.prepare(text[:length], SHORT_REPLY)


async def _pause(setup: Setup) -> None:
    await asyncio.sleep(PAUSE_CHARACTERS / setup.typing_speed)


async def typed(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    samples, lead = [], f"first token at {setup.history:,}"
    async with target.conversation() as chat:
        await chat.say(texts.opening(rng, setup.sentences(setup.history)), HISTORY_REPLY)
        for how in ("not typed", "typed and sent at once", "typed, after a pause"):
            text = texts.follow_up(rng)
            if how != "not typed":
                await _type(chat, text, setup)
            if how != "typed and sent at once":
                await _pause(setup)
            samples.append(first_token(f"{lead}, {how}", await chat.say(text, SHORT_REPLY)))
    return samples


async def spoken(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    """A question arrives whole from a speech recogniser, and is sent after a silence of two pauses."""
    (question,), seed = open_questions(rng, setup, 1), rng.randrange(2**31)
    async with target.conversation() as chat:
        await chat.say(texts.opening(rng, 1), HISTORY_REPLY)
        chat.prepare(question, SENTENCE_TOKENS, speculate=True, temperature=OPEN_TEMPERATURE, seed=seed)
        await _pause(setup)
        await _pause(setup)
        timed = await chat.say(question, SENTENCE_TOKENS, speculate=True, temperature=OPEN_TEMPERATURE, seed=seed)
    milliseconds = timed.first_token_ms() + (timed.arrivals[-1] - timed.arrivals[0]) * 1000
    counts = {"completion_tokens": timed.completion_tokens}
    return [Sample(f"the first {SENTENCE_TOKENS} tokens, after a pause", "ms", milliseconds, counts)]


async def turns(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    """The same conversation twice: sent whole, and prepared before a pause."""
    samples = []
    for how in ("not typed", "typed")[: 1 + isinstance(target, Native)]:
        async with target.conversation() as chat:
            for number in range(1, TURNS + 1):
                text = texts.follow_up(rng) if number > 1 else texts.opening(rng, 1)
                if how == "typed":
                    chat.prepare(text, setup.reply)
                await _pause(setup)
                samples.append(first_token(f"first token of turn {number}, {how}", await chat.say(text, setup.reply)))
    return samples


async def typists(target: Target, rng: random.Random, setup: Setup) -> list[Sample]:
    if not isinstance(target, Native):
        return []

    async def talk(until: asyncio.Future[object]) -> list[Timed]:
        replies = [await one_reply(target, texts.opening(rng, 1), setup.reply)]
        while not until.done():
            replies.append(await one_reply(target, texts.opening(rng, 1), setup.reply))
        return replies

    async def type_and_send(chat: Conversation, text: str) -> Timed:
        await asyncio.sleep(rng.random() / setup.typing_speed)
        await _type(chat, text, setup)
        return await chat.say(text, SHORT_REPLY)

    async with AsyncExitStack() as stack:
        chats = [await stack.enter_async_context(target.conversation()) for _ in range(TYPISTS)]
        before = [await chat.say(texts.opening(rng, setup.sentences(setup.history // 4)), 4) for chat in chats]
        messages = [texts.follow_up(rng) for _ in chats]
        await _pause(setup)
        # Half of the quiet replies come before and half after, so that a drift in the machine's speed cancels out.
        quiet_seconds = len(messages[0]) / setup.typing_speed / 2
        alone = await talk(asyncio.ensure_future(asyncio.sleep(quiet_seconds)))
        typing = asyncio.gather(*map(type_and_send, chats, messages))
        beside, sent = await talk(asyncio.ensure_future(asyncio.wait([typing]))), await typing
        await _pause(setup)
        alone += await talk(asyncio.ensure_future(asyncio.sleep(quiet_seconds)))
    new = sum(
        now.prompt_tokens - then.prompt_tokens - then.completion_tokens for now, then in zip(sent, before, strict=True)
    )
    unread = sum(timed.prompt_tokens - (timed.cached_tokens or 0) for timed in sent)
    return [
        decoding("decode while nobody types", alone),
        decoding(f"decode while {TYPISTS} people type", beside, "decode while nobody types"),
        Sample("their new prompt tokens read in time", "%", 100 * (1 - unread / new), {"new_tokens": new}),
    ]
