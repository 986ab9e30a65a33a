"""Remembers the tokenising of conversations that have no session."""

from collections.abc import Sequence

from warmchat.prompt.tokenizer import Memo
from warmchat.protocol.messages import Message, text_of

MOST_MEMOS = 64


class Memos:
    """A conversation is known by its first user message. Mistaking one for another costs only time."""

    def __init__(self) -> None:
        self._memos: dict[tuple[str, int], Memo] = {}  # the one used longest ago first

    def of(self, owner: str, path: Sequence[Message]) -> Memo:
        key = owner, hash(next((text_of(message) for message in path if message["role"] == "user"), ""))
        memo = self._memos[key] = self._memos.pop(key, Memo())
        if len(self._memos) > MOST_MEMOS:
            del self._memos[next(iter(self._memos))]
        return memo

    def forget(self, owner: str) -> None:
        self._memos = {key: memo for key, memo in self._memos.items() if key[0] != owner}
