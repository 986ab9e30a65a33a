"""Clients that keep chatting while faults fall, and the check of what they received."""

import asyncio
import itertools
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

from warmchat.cache.types import common_prefix
from warmchat.client import connect

QUESTIONS = ["Tell a long story about a lighthouse 🦩.", "Go on, at length.", "Now retell it as a poem."]


@dataclass
class Received:
    session: str
    message: dict
    options: dict
    text: str  # as it came, piece by piece
    history: int  # tokens in the turn before, if it follows one


class Talkers:
    def __init__(self, count, temperature=0.7):
        self._options = {"temperature": temperature, "max_tokens": 96, "stop": "the END"}
        self.names = [str(number) for number in range(count)]
        self.received, self.chats = [], {}
        self.heard = {name: [] for name in self.names}  # when each piece came
        self._seeds, self._calm = itertools.count(), False

    @asynccontextmanager
    async def talking(self, url):
        async with asyncio.TaskGroup() as tasks:
            for name in self.names:
                tasks.create_task(self._talk(url, name))
            await self.all_have_spoken()
            yield
            self._calm = True

    async def all_have_spoken(self):
        """Three kills with no new token between them would rightly fail a turn."""
        now = time.monotonic()
        while not all(times and times[-1] > now for times in self.heard.values()):
            await asyncio.sleep(0.05)

    def longest_silence(self, start, end):
        """Of those that began before `end` and lasted past `start`, counted from `start` at the earliest."""
        gaps = (gap for times in self.heard.values() for gap in itertools.pairwise(times))
        return max(after - max(before, start) for before, after in gaps if before < end and after > start)

    def warm_share(self):
        """Of the turns that follow another, those that reused nine tenths of it or more."""
        following = [each for each in self.received if each.history]
        return sum(each.message["usage"]["cached_tokens"] >= 0.9 * each.history for each in following) / len(following)

    async def wrong_characters(self, server):
        """Against the stored reply, and the same turn made again on a quiet server."""
        async with httpx.AsyncClient(base_url=server.http_url, trust_env=False) as http:
            return sum(await asyncio.gather(*(self._wrong(server.url, http, name) for name in self.names)))

    def summary(self, wrong):
        characters = sum(len(each.text) for each in self.received)
        return f"{len(self.received)} replies of {characters} characters, {wrong} lost, repeated or changed"

    async def _talk(self, url, name):
        """One session, in which each few turns start a new branch."""
        async with connect(url, name) as self.chats[name]:
            while not self._calm:
                parent, history = "root", 0
                for question in QUESTIONS:
                    options = self._options | {"seed": next(self._seeds)}
                    reply, text = await self.chats[name].send(question, parent=parent, options=options), ""
                    async for piece in reply:
                        text += piece
                        self.heard[name].append(time.monotonic())
                    message = await reply.result()
                    self.received.append(Received(name, message, options, text, history))
                    usage = message["usage"]
                    parent, history = message["id"], usage["prompt_tokens"] + usage["completion_tokens"]

    async def _wrong(self, url, http, name):
        stored = {message["id"]: message for message in (await http.get(f"/v1/sessions/{name}")).json()["messages"]}
        own, wrong = [each for each in self.received if each.session == name], 0
        assert sum("reason" in message for message in stored.values()) == len(own), "a turn ran twice or not at all"
        async with connect(url, name) as chat:
            for each in own:
                again = await (await chat.send(parent=each.message["parent"], options=each.options)).result()
                others = (stored[each.message["id"]]["content"], again["content"])
                wrong += max(max(len(each.text), len(other)) - common_prefix(each.text, other) for other in others)
        return wrong
