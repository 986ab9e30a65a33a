"""Each dialect beside the native protocol, on a running server: `python -m tests.measure.dialects URL [ROUNDS]`.

Each has a conversation of its own, which begins with about 1,000 tokens. In every round each is asked one follow-up of
about 40 tokens, in a rotating order, without `prepare` and without speculation. A ratio is the median over the rounds.
"""

import asyncio
import json
import secrets
import statistics
import sys
import time

import httpx

from warmchat.bench.targets import Timed
from warmchat.client import connect

REPLY_TOKENS, PAUSE_SECONDS = 48, 0.5
OPTIONS = {"temperature": 0, "max_tokens": REPLY_TOKENS, "min_tokens": REPLY_TOKENS, "draft_tokens": 0}
OPTIONS |= {"template_args": {"enable_thinking": False}}
BACKGROUND = " ".join(
    f"On day {day} the keeper counted {day * 7 % 23} ships, and wrote them down." for day in range(60)
)
QUESTION = (
    "Now think about day {} at the lighthouse. Describe the weather, the sea and the ships that passed, as the keeper "
    "would have told it to a visitor that evening."
)
# By dialect: its route, the field for the history, and how to find the text in one of its events.
DIALECTS = {
    "Chat Completions": ("/v1/chat/completions", "messages", lambda event: event["choices"][0]["delta"].get("content")),
    "Responses": ("/v1/responses", "input", lambda event: event.get("delta")),
    "Messages": ("/v1/messages", "messages", lambda event: event.get("delta", {}).get("text")),
    "Ollama": ("/api/chat", "messages", lambda event: event["message"]["content"]),
}


class OverHttp:
    def __init__(self, http, route, field, text_of):
        self._http, self._route, self._field, self._text_of, self._history = http, route, field, text_of, []

    async def say(self, text):
        self._history.append({"role": "user", "content": text})
        timed, reply = Timed(completion_tokens=REPLY_TOKENS), ""
        body = {self._field: self._history, "stream": True, **OPTIONS} | (
            {"store": False} if self._field == "input" else {}
        )
        async with self._http.stream("POST", self._route, json=body) as response:
            async for line in response.raise_for_status().aiter_lines():
                data = line.removeprefix("data:").strip()
                if data.startswith("{") and (piece := self._text_of(json.loads(data))):
                    timed.arrivals.append(time.perf_counter())
                    reply += piece
        self._history.append({"role": "assistant", "content": reply})
        return timed


class Native:
    def __init__(self, chat):
        self._chat = chat

    async def say(self, text):
        timed = Timed(completion_tokens=REPLY_TOKENS)
        async for _ in await self._chat.send(text, options=OPTIONS):
            timed.arrivals.append(time.perf_counter())
        return timed


def compared(own, native):
    ratios = sorted(ours / theirs for ours, theirs in zip(own, native, strict=True))
    low, middle, high = statistics.quantiles(ratios, n=4)
    return f"{statistics.median(own):7.1f}  {middle:.2f}x ({low:.2f} to {high:.2f})"


async def main(url, rounds=20):
    session = secrets.token_hex(8)
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=600) as http, connect(url, session) as chat:
        talkers = {"native": Native(chat)} | {name: OverHttp(http, *each) for name, each in DIALECTS.items()}
        for talker in talkers.values():
            await talker.say(f"{secrets.randbelow(10**6):06} {BACKGROUND}")
        names, times = list(talkers), {name: [] for name in talkers}
        for number in range(int(rounds)):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                await asyncio.sleep(PAUSE_SECONDS)
                times[name].append(await talkers[name].say(QUESTION.format(number)))
        await http.delete(f"/v1/sessions/{session}")
    print(f"{'':18}first token, ms (quartiles)   tokens/s")
    for name in names:
        measures = (Timed.first_token_ms, Timed.decode_rate)
        print(
            f"{name:18}",
            *(compared(list(map(each, times[name])), list(map(each, times["native"]))) for each in measures),
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
