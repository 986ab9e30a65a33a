"""Remembers the tokenising of conversations that have no session."""

from collections.abc import Sequence

from warmchat.prompt.tokenizer import TokenizerCache
from warmchat.protocol.messages import Message, text_of

MAX_CACHES = 64


class TokenizerCaches:
    """A conversation is known by its first user message. Mistaking one for another costs only time."""

    def __init__(self) -> None:
        self._caches: dict[tuple[str, int], TokenizerCache] = {}  # the one used longest ago first

    def of(self, owner: str, path: Sequence[Message]) -> TokenizerCache:
        key = owner, hash(next((text_of(message) for message in path if message["role"] == "user"), ""))
        tokenizer_cache = self._caches[key] = self._caches.pop(key, TokenizerCache())
        if len(self._caches) > MAX_CACHES:
            del self._caches[next(iter(self._caches))]
        return tokenizer_cache

    def forget(self, owner: str) -> None:
        self._caches = {key: tokenizer_cache for key, tokenizer_cache in self._caches.items() if key[0] != owner}
