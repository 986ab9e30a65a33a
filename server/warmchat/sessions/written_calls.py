"""Remembers how the model wrote its calls, for clients that send them back with their keys in another order.

The prompt then has the very tokens whose KV is cached.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from warmchat.owner_cache import OwnerCache
from warmchat.protocol.messages import Call, Message

CACHED_CHARACTERS = 16 << 20
MAX_IDS = 8  # of equal calls


def _number(text: str) -> float | int:
    """A client in JavaScript or Go turns 2.0 into 2."""
    number = float(text)
    return int(number) if number.is_integer() else number


def call_digest(call: Call) -> bytes:
    """It is the same for two calls of one tool whose arguments are equal as JSON."""
    arguments: Any = call["function"]["arguments"]
    try:
        text = json.dumps([call["function"]["name"], json.loads(arguments, parse_float=_number)], sort_keys=True)
    except (ValueError, RecursionError):
        text = json.dumps([call["function"]["name"], "not JSON", arguments])
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


class WrittenCalls:
    def __init__(self) -> None:
        # For each digest, the arguments of its first call and of its latest ones, by their ids.
        self._written: OwnerCache[dict[str, str]] = OwnerCache(
            CACHED_CHARACTERS, lambda by_id: sum(map(len, by_id.values()))
        )

    def remember(self, owner: str, calls: Iterable[Call]) -> None:
        for call in calls:
            earlier = list((self._written.get(owner, digest := call_digest(call)) or {}).items())
            kept = dict(earlier[:1] + earlier[1:][2 - MAX_IDS :])
            self._written.put(owner, digest, kept | {call["id"]: call["function"]["arguments"]})

    def as_written(self, owner: str, path: Sequence[Message]) -> list[Message]:
        return [
            {**message, "tool_calls": [self._as_written(owner, call) for call in message["tool_calls"]]}
            if "tool_calls" in message
            else message
            for message in path
        ]

    def forget(self, owner: str) -> None:
        self._written.forget(owner)

    def _as_written(self, owner: str, call: Call) -> Call:
        """Some clients make up their own ids, so a call whose id is unknown is taken for the first that equals it."""
        by_id = self._written.get(owner, call_digest(call))
        if not by_id or (call["id"] not in by_id and call["function"]["arguments"] in by_id.values()):
            return call
        arguments = by_id.get(call["id"]) or next(iter(by_id.values()))
        return {**call, "function": {"name": call["function"]["name"], "arguments": arguments}}
