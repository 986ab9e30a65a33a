"""Appends for tests that use a store directly."""

from warmchat.store.interface import Append, Event, Meta, SessionKey

KEY = SessionKey("ann", "chat")
META = Meta("model", 1.0, 2.5, "m1", 10, {"prompt_tokens": 3}, {"host": "here", "device": "cpu"}, {"seed": 2**63 - 1})
AWKWARD = "'; DROP TABLE sessions; -- \x00 {a}:b/%2F \\ \" \n 🦩"


def events(after, count, writer="w"):
    return [
        Event(seq, writer, {"text": AWKWARD, "list": []}, {"n": seq}) for seq in range(after + 1, after + count + 1)
    ]


def extend(after, count=1, writer="w", key=KEY, **fields):
    return Append(key, writer, after, events(after, count, writer), **fields)


def create(key=KEY, count=1, **fields):
    return extend(0, count, key=key, **{"claim": True, "meta": META, "title": "first", **fields})
