"""Tokenizer caches for conversations that have no session, such as those of Chat Completions."""

from collections.abc import Sequence

from warmchat.protocol.messages import Message, text_of
from warmchat.serving.input_processor import ConversationCache

MAX_CACHES = 64


class TokenizerCaches:
    """A conversation is identified by its owner and first user message. A collision only costs time."""

    def __init__(self) -> None:
        self._caches: dict[tuple[str, int], ConversationCache] = {}  # least recently used first

    def of(self, owner: str, path: Sequence[Message]) -> ConversationCache:
        key = owner, hash(next((text_of(message) for message in path if message["role"] == "user"), ""))
        tokenizer_cache = self._caches[key] = self._caches.pop(key, ConversationCache())
        if len(self._caches) > MAX_CACHES:
            del self._caches[next(iter(self._caches))]
        return tokenizer_cache

    def forget(self, owner: str) -> None:
        self._caches = {key: tokenizer_cache for key, tokenizer_cache in self._caches.items() if key[0] != owner}
