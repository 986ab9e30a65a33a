"""What a search looks through: each message's distinct words, folded so that case and accents do not count.

A query's words are looked for as substrings, which needs no knowledge of where a script's words end.
"""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

from warmchat.protocol.messages import Message, is_running, text_of
from warmchat.store import bloom

SEARCHED_CHARACTERS = 256 << 10  # of one message
FILLING_CHARACTERS = 16 << 10  # of distinct words, which would set most bits of a Bloom filter anyway
# The accents of Latin, Greek and Cyrillic, and the vowel marks that Hebrew and Arabic mostly leave out.
OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u0670]")


class Words(NamedTuple):
    by_message: dict[str, str]  # from a message's id to its words, with spaces between them
    bloom: int  # the filter of them all


def folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = OPTIONAL_MARKS.sub("", unicodedata.normalize("NFKD", text).casefold())
    return unicodedata.normalize("NFC", bare).replace("\u2019", "'")


def words_in(text: str) -> list[str]:
    return list(dict.fromkeys(folded(text).split()))


def searched_text(message: Message) -> str:
    return "" if is_running(message) or "content" not in message else text_of(message)[:SEARCHED_CHARACTERS]


def words_of(messages: Iterable[Message]) -> Words:
    """An erased message fills the filter, which hides the bits that its text had set."""
    by_message, bits = {}, 0
    for message in messages:
        words = words_in(searched_text(message))
        by_message[message["id"]] = text = " ".join(words)
        if message.get("erased") or len(text) > FILLING_CHARACTERS:
            bits = bloom.FULL
        elif bits != bloom.FULL:
            bits |= bloom.filter_of(words)
    return Words(by_message, bits)
