"""Keeps a cache hit from ending inside a span, whose tokens can only be computed together."""

from collections.abc import Sequence

from warmchat.cache.interface import Cache
from warmchat.cache.types import Allocation, CacheKey
from warmchat.engine.placeholders import PlaceholderEmbeddings


def acquire_whole_spans(
    cache: Cache, tokens: Sequence[int], cache_key: CacheKey, placeholders: PlaceholderEmbeddings | None, length: int
) -> Allocation | None:
    """Like `Cache.acquire`, with room for `length` tokens. Of a span whose last pages are gone, nothing is reused."""
    allocation = cache.acquire(tokens, cache_key)
    while allocation and placeholders and (span := placeholders.span_cut_at(allocation.reused)):
        cache.release(allocation, tokens[: allocation.reused])
        allocation = cache.acquire(tokens[: span.start + 1], cache_key)  # the last token is never reused
    if allocation and not cache.grow(allocation, length):
        cache.release(allocation, tokens[: allocation.reused])
        return None
    return allocation
