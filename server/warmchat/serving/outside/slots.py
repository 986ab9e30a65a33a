"""Remembers what an engine was last sent, so that a conversation goes back to where its KV is.

On llama-server these are its own slots. Other engines share one cache, and a slot then only stands for a request.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from warmchat.cache.types import NO_SESSION

Tokens = NDArray[np.int32]


def as_tokens(tokens: Sequence[int] = ()) -> Tokens:
    return np.array(tokens, np.int32)


@dataclass(frozen=True, slots=True)
class Conversation:
    salt: bytes  # of its identity
    session: str  # NO_SESSION if its client keeps the history
    tokens: Tokens


@dataclass(slots=True, eq=False)
class Slot:
    number: int
    salt: bytes | None = None  # None while it may hold anyone's KV
    session: str = NO_SESSION
    tokens: Tokens = field(default_factory=as_tokens)
    is_busy: bool = False
    used_at: float = 0

    def known_length(self, conversation: Conversation) -> int:
        """How many of the conversation's first tokens it holds."""
        length = min(len(self.tokens), len(conversation.tokens)) if self.salt == conversation.salt else 0
        differences = np.flatnonzero(self.tokens[:length] != conversation.tokens[:length])
        return int(differences[0]) if len(differences) else length

    def claim_on(self, conversation: Conversation) -> int:
        """Above 0 if the conversation last ran here. Without a session, that is told by its tokens."""
        if self.salt != conversation.salt or self.session != conversation.session:
            return 0
        known = self.known_length(conversation)
        is_same = self.session != NO_SESSION or known == len(conversation.tokens) or 2 * known > len(self.tokens)
        return known + 1 if is_same else 0

    def clear(self) -> None:
        self.salt, self.session, self.tokens, self.used_at = None, NO_SESSION, as_tokens(), 0


class Slots:
    def __init__(self, count: int) -> None:
        self.all = [Slot(number) for number in range(count)]
        self._free = asyncio.Semaphore(count)

    @property
    def busy(self) -> int:
        return sum(slot.is_busy for slot in self.all)

    def claim_on(self, conversation: Conversation) -> int:
        return max((slot.claim_on(conversation) for slot in self.all if not slot.is_busy), default=0)

    @asynccontextmanager
    async def take(self, conversation: Conversation, on_wait: Callable[[], None]) -> AsyncIterator[Slot]:
        """The conversation's own slot if that is free, or else the one that has been idle for longest."""
        if self._free.locked():
            on_wait()
        async with self._free:
            free = (slot for slot in self.all if not slot.is_busy)
            slot = max(free, key=lambda each: (each.claim_on(conversation), -each.used_at))
            if slot.salt != conversation.salt:
                slot.clear()
            slot.is_busy, slot.session = True, conversation.session
            try:
                yield slot
            finally:
                slot.is_busy, slot.used_at = False, time.monotonic()

    def forget(self, session: str) -> None:
        for slot in self.all:
            if slot.session == session:
                slot.clear()
