"""A Bloom filter of the byte trigrams in a session's words, so that a search reads only the sessions that may match.

A filter is an integer, and a session's is the union of its messages'. It is stored, so changing the hash or the size
needs a new FORMAT.
"""

import zlib
from collections.abc import Iterable

BITS = 4096
BYTES = BITS // 8
FULL = (1 << BITS) - 1  # matches every query


def filter_of(words: Iterable[str]) -> int:
    trigrams = {word[start : start + 3] for word in map(str.encode, words) for start in range(len(word) - 2)}
    return sum(1 << bit for bit in {zlib.crc32(trigram) % BITS for trigram in trigrams})


def as_hex(bits: int) -> str:
    return bits.to_bytes(BYTES).hex()
