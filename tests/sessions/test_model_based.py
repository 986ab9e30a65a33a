"""Random use by several clients, checked against a plain model of what each must see."""

import asyncio
import copy
import random
from contextlib import suppress

import pytest
from websockets import ConnectionClosed

from tests.support.parrot import Parrot
from tests.support.servers import until
from tests.support.wire import LOGGED, Wire
from warmchat.cache.types import CacheKey
from warmchat.serving import handover
from warmchat.sessions import read_ahead, session


class Viewer:
    """A client that knows only the protocol."""

    def __init__(self, server, name, binary):
        self.server, self.name, self.binary = server, name, binary
        self.messages, self.head, self.seq, self.cursor = {}, "root", 0, None
        self.pongs, self.codes, self.readies = 0, set(), []

    async def connect(self):
        self.wire = await Wire.open(self.server, self.name, self.cursor, binary=self.binary)
        ready = self.wire.ready
        self.readies.append(ready["resumed"])
        if ready["resumed"]:
            assert ready["seq"] == self.seq
        else:
            self.messages, self.head = {message["id"]: message for message in ready["messages"]}, ready["head"]
        self.seq, self.cursor = ready["seq"], ready["cursor"]
        self.reader = asyncio.create_task(self._read())

    async def drop(self):
        self.wire.drop()
        await self.reader

    async def _read(self):
        with suppress(ConnectionClosed):
            while True:
                frame = await self.wire.receive()
                self.pongs += frame["type"] == "heartbeat"
                self.codes.add(frame.get("code"))
                if frame["type"] in LOGGED:
                    self._apply(copy.deepcopy(frame))

    def _apply(self, event):
        assert event["seq"] == self.seq + 1
        self.seq, self.cursor = event["seq"], event["cursor"]
        if event["type"] == "turn.started":
            assert not self.running, "one reply at a time"
            assert not any(message["id"] in self.messages for message in event["messages"])
            self.messages |= {message["id"]: message for message in event["messages"]}
            self.head = event["messages"][-1]["id"]
        elif event["type"] == "delta":
            self.messages[self.head]["content"] += event["text"]
        else:
            assert self.running
            assert event["message"]["content"] == self.messages[self.head]["content"]
            self.messages[self.head] = event["message"]

    @property
    def running(self):
        return self.messages.get(self.head, {}).get("reason", "") is None


async def act(viewer, rng, sent):
    action = rng.choices(["send", "edit", "resend", "cancel", "drop", "wait", "type"], [5, 3, 2, 2, 3, 3, 3])[0]
    if action in ("send", "edit"):
        parent = viewer.head if action == "send" else rng.choice(["root", *viewer.messages])
        content = None if action == "edit" and rng.random() < 0.4 else "".join(rng.choices("ab", k=rng.randint(1, 30)))
        frame = {"turn": f"t{len(sent)}", "content": content, "parent": parent, "interrupt": rng.random() < 0.5}
        sent.append(frame | {"options": {"max_tokens": rng.randint(1, 60)}})
        await viewer.wire.send("send", **sent[-1])
    elif action == "resend" and sent:
        await viewer.wire.send("send", **rng.choice(sent[-3:]))
    elif action == "cancel" and sent:
        await viewer.wire.send("cancel", turn=rng.choice(sent[-2:])["turn"])
    elif action == "type":
        await viewer.wire.send("prepare", content="".join(rng.choices("ab", k=rng.randint(0, 30))))
    elif action == "drop":
        await viewer.drop()
        await asyncio.sleep(rng.random() / 30)
        await viewer.connect()
    await asyncio.sleep(rng.random() / 300)


async def reach_every_outcome(viewer, sent):
    """Which outcomes random use reaches depends on the machine's speed, so each session ends with all of them."""
    for turn, interrupt, max_tokens in (("cancelled", True, 150), ("busy", False, 1), ("whole", True, 20)):
        frame = {"turn": turn, "content": "ab", "parent": "root", "interrupt": interrupt}
        sent.append(frame | {"options": {"max_tokens": max_tokens}})
        await viewer.wire.send("send", **sent[-1])
    await until(lambda: viewer.messages.get(viewer.head, {}).get("turn") == "whole" and not viewer.running)
    await viewer.wire.send("send", **sent[-1])
    await until(lambda: "duplicate_turn" in viewer.codes)


async def cold_text(server, messages, message):
    """What a server with an empty cache says after exactly the messages that the reply reports to have kept."""
    path, parent = [], message["parent"]
    while parent != "root":
        path.insert(0, messages[parent])
        parent = path[0]["parent"]
    assert all(each.get("dropped", 0) <= message.get("dropped", 0) for each in path), "what was dropped stays dropped"
    if "window" in message:
        path = path[path.index(messages[message["window"]["first"]]) :]
    count = message["usage"]["completion_tokens"]
    opening = {"role": "assistant", "content": message["content"][:-count]}
    wire = await Wire.open(server, "cold")
    text = (await wire.turn(messages=[*path, opening], max_tokens=count, options={"overflow": "error"}))["content"]
    await server.http.delete("/v1/sessions/cold")
    return text


@pytest.mark.parametrize("seed", range(3))
async def test_every_view_equals_the_store_and_no_page_leaks(start_server, each_store, seed, monkeypatch, tmp_path):
    monkeypatch.setattr(handover, "MAX_PACE_SECONDS", 0.002)
    monkeypatch.setattr(session, "IDLE_SECONDS", 0.01)
    # The pool holds one context for three sessions, so evictions and preemptions are constant.
    small = {"context": 256, "kv_memory": "256KB", "max_frame_rate": 10_000, **each_store}
    if seed:  # and it reads ahead, speculates and has lower tiers
        monkeypatch.setattr(read_ahead, "PAUSE_SECONDS", 0.005)
        small |= {"no_read_ahead": False, "host_cache": "128KB", "disk_cache": "512KB"}
    parrot = Parrot(0.0005)
    parrot.token_cost = 0.05 if seed else 1.0
    server = await start_server(parrot, **small)
    viewers = [Viewer(server, name, binary) for name in "xyz" for binary in (False, True)]
    sent = {name: [] for name in "xyz"}

    async def play(viewer, rng):
        await viewer.connect()
        for _ in range(120):
            await act(viewer, rng, sent[viewer.name])
        await viewer.wire.send("ping")
        await until(lambda: viewer.pongs or viewer.reader.done())

    await asyncio.gather(*(play(viewer, random.Random(f"{seed} {n}")) for n, viewer in enumerate(viewers)))
    await asyncio.gather(*(reach_every_outcome(viewer, sent[viewer.name]) for viewer in viewers if viewer.binary))
    await until(lambda: not server.backend.services.quota._holds)
    cold = await start_server(Parrot(), context=256, data_dir=tmp_path / "cold")
    for viewer in viewers:
        stored = await server.stored(viewer.name)
        await until(lambda viewer=viewer, stored=stored: viewer.seq == stored.events[-1].seq or viewer.reader.done())
        await viewer.drop()
        assert (list(viewer.messages.values()), viewer.head) == (stored.messages, stored.meta.head)
        replies = [message for message in stored.messages if "reason" in message]
        assert len({message["turn"] for message in replies}) == len(replies) == len(stored.turns)
        assert {message["reason"] for message in replies} == {"length", "cancelled"}
        for message in [message for message in replies if message["reason"] == "length"][: 10 * viewer.binary]:
            if message["usage"]["completion_tokens"] == next(
                frame["options"]["max_tokens"] for frame in sent[viewer.name] if frame["turn"] == message["turn"]
            ):
                assert await cold_text(cold, viewer.messages, message) == message["content"]
    codes = set().union(*(viewer.codes for viewer in viewers))
    assert {"busy", "duplicate_turn"} <= codes <= {None, "busy", "duplicate_turn", "invalid", "context_overflow"}
    assert {resumed for viewer in viewers for resumed in viewer.readies} == {True, False}
    await until(lambda: server.generator.engine.is_idle and not server.cache.is_restoring)
    assert server.cache.allocated == 0
    assert len(set(server.cache.acquire([1] * 256, CacheKey(b"", "all")).pages)) == 64
